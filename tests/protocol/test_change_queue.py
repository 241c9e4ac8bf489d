from trio_mcp_host._host.listening import ChangeQueue

LIST, UPDATED = "notifications/prompts/list_changed", "notifications/resources/updated"


async def test_duplicates_are_merged_and_a_full_queue_keeps_its_list_changes():
    changes = ChangeQueue(limit=3)
    changes.put(LIST)
    for uri in "abcdd":
        changes.put(UPDATED, uri)
    changes.end()
    assert [each async for each in changes] == [(LIST, None), (UPDATED, "c"), (UPDATED, "d")]
