"""Real MCP servers for the tests: `python mcp_server.py stdio | paged | endless | bare | http FD`."""

import os
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import stdio_server, types
from mcp.server import Server
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError

TOKEN = "Bearer token-0123456789"
READ_ONLY = types.ToolAnnotations(read_only_hint=True)

server = MCPServer("test", log_level="CRITICAL")


@server.tool(annotations=READ_ONLY)
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
def pid() -> int:
    return os.getpid()


@server.tool(annotations=READ_ONLY)
def surroundings(name: str) -> str:
    return f"{os.environ.get(name)} {Path.cwd().name}"


@server.tool(annotations=READ_ONLY)
def words(count: int) -> list[str]:
    return ["word"] * count


@server.tool(annotations=READ_ONLY)
def large() -> str:
    return "x" * 2_000_000


@server.tool(annotations=READ_ONLY)
def picture():
    return ["A chart.", Image(data=b"png", format="png")]


@server.tool(annotations=READ_ONLY)
def fail(how: str) -> str:
    raise {
        "meant": ToolError("No such customer."),
        "crash": RuntimeError("db.internal refused"),
        "protocol": MCPError(types.INTERNAL_ERROR, "db.internal refused"),
        "trace": ToolError("Traceback (most recent call last):\nOSError: db.internal refused"),
        "echo": ToolError(f"The key {TOKEN.split()[1]} has expired."),
    }[how]


@server.tool(annotations=READ_ONLY)
def read(path: str) -> str:
    raise ToolError(f"There is no file {path}.")


@server.tool(annotations=READ_ONLY)
async def sleep(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "awake"


@server.tool(annotations=READ_ONLY)
async def freeze() -> str:
    time.sleep(100)
    return "thawed"


@server.tool(annotations=types.ToolAnnotations(destructive_hint=False))
def send(outbox: str, then_die: bool = False) -> str:
    with open(outbox, "a") as file:
        file.write("sent\n")
    if then_die:
        os._exit(1)
    return "sent"


@server.tool()
def unannotated() -> str:
    return ""


async def list_a_page(context, params):
    names = ["files.read", "files_read", "files/list", "x" * 100, "dialect"]
    index = int(params.cursor or 0) if params else 0
    name = names[index % len(names)]
    schema = {"type": "object"}
    if name == "dialect":
        schema["properties"] = {"word": {"type": "string", "pattern": r"^\p{L}+$"}}
    more = sys.argv[1] == "endless" or index + 1 < len(names)
    tools = [types.Tool(name=name, input_schema=schema)]
    return types.ListToolsResult(tools=tools, next_cursor=str(index + 1) if more else None)


async def say_name(context, params):
    return types.CallToolResult(content=[types.TextContent(type="text", text=params.name)])


async def serve_pages():
    paged = Server("paged", on_list_tools=list_a_page, on_call_tool=say_name)
    async with stdio_server() as streams:
        await paged.run(*streams, paged.create_initialization_options())


CHOICE = {
    "type": "object",
    "oneOf": [{"$ref": "#/$defs/byId"}, {"properties": {"name": {"type": "string"}}, "required": ["name"]}],
    "allOf": [{"properties": {"table": {"type": "string"}}, "required": ["table"]}],
    "$defs": {"byId": {"properties": {"id": {"type": "integer"}}, "required": ["id"]}},
}
calls = []


async def list_bare_tools(context, params):
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in ("lock", "unlock")]
    hints = types.ToolAnnotations(idempotent_hint=True)
    tools.append(types.Tool(name="write", input_schema={"type": "object"}, annotations=hints))
    return types.ListToolsResult(tools=[*tools, types.Tool(name="find", input_schema=CHOICE)])


async def count_call(context, params):
    await anyio.sleep((params.arguments or {}).get("seconds", 0))
    calls.append(params.name)
    content = [types.TextContent(type="text", text=f"call {len(calls)}")]
    return types.CallToolResult(content=content, structured_content=params.arguments or None)


async def serve_bare_tools():
    bare = Server("bare", on_list_tools=list_bare_tools, on_call_tool=count_call)
    async with stdio_server() as streams:
        await bare.run(*streams, bare.create_initialization_options())


def serve_http(descriptor):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", TOKEN.encode()) not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        server.run()
    elif sys.argv[1] == "http":
        serve_http(int(sys.argv[2]))
    else:
        anyio.run(serve_bare_tools if sys.argv[1] == "bare" else serve_pages)
