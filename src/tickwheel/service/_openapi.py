"""Generates the OpenAPI document from the request and response types of the API's operations."""

from typing import Any, get_args

import msgspec

from tickwheel import __version__
from tickwheel.durable._internal import schemas
from tickwheel.service._problems import PROBLEM_MEDIA_TYPE
from tickwheel.service._routes import OPERATIONS, Operation

_PATH_PARAMETER_SCHEMAS = {
    "topic": {"type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$"},
    "key": {"type": "string", "minLength": 1, "maxLength": 512},
}
_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid. Nothing was stored.",
    "401": "The token is missing or invalid.",
    "403": "The token is read-only.",
    "404": "The timer or the path does not exist.",
    "413": "The body exceeds 16 MiB.",
    "503": "The store is unavailable. The outcome of the request is unknown.",
}


def build_openapi_document() -> dict[str, Any]:
    types: list[Any] = [schemas.Problem]
    for operation in OPERATIONS:
        types += [operation.request_type, *_get_response_types(operation)]
    type_schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas_by_type = dict(zip(types, type_schemas, strict=True))

    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        path_item = paths.setdefault(operation.path, {})
        path_item[operation.method.lower()] = _build_operation_object(operation, schemas_by_type, components)

    problem_content = {PROBLEM_MEDIA_TYPE: {"schema": schemas_by_type[schemas.Problem]}}
    error_responses = {
        status: {"description": description, "content": problem_content}
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "tickwheel", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": error_responses,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _get_response_types(operation: Operation) -> tuple[Any, ...]:
    """The members of `response_type` if it is a union, or else that one type."""
    return get_args(operation.response_type) or (operation.response_type,)


def _build_operation_object(
    operation: Operation, schemas_by_type: dict[Any, Any], components: dict[str, Any]
) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schema}
        for name, schema in _PATH_PARAMETER_SCHEMAS.items()
        if f"{{{name}}}" in operation.path
    ]
    alternatives = [schemas_by_type[response_type] for response_type in _get_response_types(operation)]
    response_schema = alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}
    success_response = {"description": "Success.", "content": {"application/json": {"schema": response_schema}}}
    error_responses = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERROR_DESCRIPTIONS}
    operation_object: dict[str, Any] = {
        "operationId": operation.operation_id,
        "summary": operation.handler.__doc__,
        "parameters": parameters,
        "responses": {"200": success_response} | error_responses,
    }
    if operation.method == "GET":
        for name, schema in components[operation.request_type.__name__]["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    elif operation.request_type is not schemas.EmptyRequest:
        request_schema = schemas_by_type[operation.request_type]
        operation_object["requestBody"] = {"content": {"application/json": {"schema": request_schema}}}
    return operation_object
