"""The comparison as a Markdown table, and as a chart."""

import html

import attrs

BASELINE = "d251d6d"


@attrs.frozen
class Row:
    """One comparison between our figure and another.

    The benchmark fails if the ratio is above `target`. `aim` is only printed, and fails nothing.

    `against` is our figure with the code of `--against`. If that code is `BASELINE`, the benchmark
    also fails if the ratio to `against` is above `baseline_target`.
    """

    measure: str
    unit: str
    ours: float
    other: str
    theirs: float
    target: float | None = None
    aim: float | None = None
    against: float | None = None
    baseline_target: float | None = None

    @property
    def ratio(self):
        return self.ours / self.theirs

    def show(self, value):
        return f"{value:,.{1 if value < 100 else 0}f} {self.unit}"


def table(rows):
    """Return the Markdown table for docs/evidence/performance.md."""
    lines = [
        (r.measure, r.show(r.ours), f"{r.show(r.theirs)} ({r.other})", f"{r.ratio:.2f}")
        for r in rows
    ]
    return _markdown(("measure", "ours", "compared with", "ratio"), lines)


def verdicts(rows, against):
    """A table of each ratio beside its target, and whether every target is met."""
    ratios = []
    for row in rows:
        ratios.append((row.measure, row.other, row.ratio, row.target, row.aim))
        if row.against:
            target = row.baseline_target if against.startswith(BASELINE) else None
            other = f"{against}, at {row.show(row.against)}"
            ratios.append((row.measure, other, row.ours / row.against, target, None))
    lines, all_met = [], True
    for measure, other, ratio, target, aim in ratios:
        verdict = f"{target:g}" if target else f"aim: {aim:g}" if aim else ""
        if target and ratio > target:
            verdict, all_met = f"{verdict}, **missed**", False
        lines.append((measure, other, f"{ratio:.3f}", verdict))
    return _markdown(("measure", "compared with", "ratio", "target"), lines), all_met


def _markdown(head, lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def chart(rows):
    """Return an SVG chart in which each row has our bar above the peer's full-length bar."""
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
