"""aider. Its `.env` and YAML files outrank its environment, and its flags outrank those files."""

import re
from pathlib import Path

from runcap._errors import UsageError
from runcap.gateway._clients import CLIENT_SETTINGS, LITELLM, OPENAI
from runcap.gateway.agents._launch import CodingAgent, Launch, project_folders, read_text

_VALUE = r"""[ \t]*["']?([^\s"'#,\]]+)"""
_ASSIGNMENT = re.compile(rf"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*={_VALUE}", re.M)
_OPTION = re.compile(rf"^([\w-]+):{_VALUE}", re.M)
_SET_ENV = re.compile(r"^set-env:(.*(?:\n[ \t#-].*|\n)*)", re.M)
_PAIR = re.compile(r"""(\w+)=([^\n"',\]]*)""")
_MODEL_OPTIONS = ("model", "weak-model", "editor-model")
_CAPPED_PREFIXES = ("anthropic", "openai", *LITELLM)
_LOCAL_PREFIXES = ("ollama", "ollama_chat", "lm_studio")


def _wire(launch: Launch) -> None:
    folders = [launch.home(), project_folders()[0], Path()]
    yaml_files = [folder / ".aider.conf.yml" for folder in folders]
    yaml_files += map(Path, filter(None, [launch.last("-c", "--config")]))
    options: dict[str, str] = {}
    set_env: dict[str, str] = {}
    for path in yaml_files:
        text = re.sub(r"(?m)(^|[ \t])#.*", "", read_text(path))
        options |= _OPTION.findall(text)
        set_env = dict(_PAIR.findall("".join(_SET_ENV.findall(text)))) or set_env
    flagged = dict(pair.partition("=")[::2] for _, pair in launch.values("--set-env"))

    variables = dict(launch.environment)
    env_file = launch.last("--env-file") or variables.get("AIDER_ENV_FILE") or options.get("env-file")
    for path in (*(folder / ".env" for folder in folders), Path(env_file or ".env")):
        variables |= _ASSIGNMENT.findall(read_text(path))
    variables |= flagged or set_env

    def option(name: str) -> str:
        variable = f"AIDER_{name.upper().replace('-', '_')}"
        return launch.last(f"--{name}") or variables.get(variable) or options.get(name, "")

    for model in map(option, _MODEL_OPTIONS):
        if "/" in model and model.partition("/")[0] not in (*_CAPPED_PREFIXES, *_LOCAL_PREFIXES):
            raise UsageError(
                f"aider's model {model!r} would go around the cap. Choose one of these providers:"
                f" {', '.join(_CAPPED_PREFIXES)}. With openai/, OPENAI_API_BASE can name any other."
            )
    if base := option("openai-api-base"):
        variables["OPENAI_API_BASE"] = base
    if routed := _routed(launch, variables):
        # A --set-env flag replaces the list in the YAML files, so that list is passed on too.
        pairs = ({} if flagged else set_env) | routed
        added = [f"--set-env={name}={value.strip()}" for name, value in pairs.items()]
        added += [f"--openai-api-base={routed['OPENAI_API_BASE']}"] if "OPENAI_API_BASE" in routed else []
        place = launch.arguments.index("--") if "--" in launch.arguments else len(launch.arguments)
        launch.arguments[place:place] = added
        launch.needs_arguments = any(
            not launch.router.upstream_of(variables.get(name, "")) for name in routed
        )


def _routed(launch: Launch, variables: dict[str, str]) -> dict[str, str]:
    """The gateway's address for each base URL that aider would otherwise take from elsewhere."""
    router, routed = launch.router, {}
    for setting in CLIENT_SETTINGS:
        for name in (setting.variable, *setting.aliases):
            if (url := variables.get(name)) and router.upstream_of(url) is None:
                routed[name] = router.route(url, setting, name)
    # LiteLLM prefers OPENAI_BASE_URL, which the user may have only because `exec` sets it.
    is_default = router.upstream_of(variables.get(OPENAI.variable, "")) == OPENAI.default_url
    if is_default and (base := routed.get("OPENAI_API_BASE") or variables.get("OPENAI_API_BASE")):
        routed[OPENAI.variable] = base
    return routed


AIDER = CodingAgent("aider", ("aider-chat",), _wire, ("-m", "--message", "--msg", "-f", "--message-file"))
