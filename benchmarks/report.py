"""The comparison as a Markdown table, and as a chart."""

import html

import attrs


@attrs.frozen
class Row:
    measure: str
    unit: str
    ours: float
    other: str
    theirs: float
    target: float

    @property
    def ratio(self):
        return self.ours / self.theirs

    @property
    def met(self):
        return self.ratio <= self.target

    def show(self, value):
        return f"{value:,.{1 if value < 100 else 0}f} {self.unit}"


def table(rows):
    lines = ["| measure | ours | compared with | ratio | target |", "| --- " * 5 + "|"]
    for row in rows:
        against = f"{row.show(row.theirs)} ({row.other})"
        target = f"{row.target:g}" if row.met else f"{row.target:g}, **missed**"
        cells = (row.measure, row.show(row.ours), against, f"{row.ratio:.2f}", target)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows):
    """For each row, our bar over the peer's, which is full length."""
    left, width, step = 250, 300, 46
    shapes = [
        '<text x="10" y="22" font-weight="bold">Cost beside the best peer (less is better)</text>'
    ]
    for number, row in enumerate(rows):
        top = 40 + number * step
        name = html.escape(row.measure.replace("`", ""))
        shapes.append(f'<text x="{left - 10}" y="{top + 21}" text-anchor="end">{name}</text>')
        bars = (
            (top, row.ratio, "#1f6f8b", f"{row.show(row.ours)}, trio-mcp-host"),
            (top + 17, 1, "#c4c9cc", f"{row.show(row.theirs)}, {row.other}"),
        )
        for y, share, colour, label in bars:
            length = round(share * width)
            shapes.append(
                f'<rect x="{left}" y="{y}" width="{length}" height="15" fill="{colour}"/>'
            )
            shapes.append(f'<text x="{left + length + 6}" y="{y + 12}">{label}</text>')
    size = f'width="780" height="{44 + len(rows) * step}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
