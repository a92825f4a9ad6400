"""Generated clients depend on the OpenAPI document, so any change to it must update `fixtures/openapi.json`."""

import json
from pathlib import Path

from tickwheel.service._openapi import build_openapi_document

SNAPSHOT_PATH_PATH = Path(__file__).parent / "fixtures" / "openapi.json"


def remove_prose(node):
    if isinstance(node, dict):
        prose_names = {name for name in ("description", "summary") if isinstance(node.get(name), str)}
        return {name: remove_prose(value) for name, value in node.items() if name not in prose_names}
    return [remove_prose(item) for item in node] if isinstance(node, list) else node


def test_operations_and_schemas_match_the_snapshot():
    released_document = json.loads(SNAPSHOT_PATH_PATH.read_bytes())
    assert remove_prose(build_openapi_document()) == remove_prose(released_document)
