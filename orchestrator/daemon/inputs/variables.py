"""Selects the submitter's variables that can affect a result: all but those known not to."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

# Set by the shell, the terminal, the login session or an editor.
_SESSION_VARIABLE = re.compile(
    r"_|SHLVL|SHELL|PWD|OLDPWD|PS[0-4]|PROMPT_(?:COMMAND|DIRTRIM|EOL_MARK)"
    r"|HIST(?:FILE|SIZE|FILESIZE|CONTROL|IGNORE|TIMEFORMAT)"
    r"|LS_?COLORS|TERM(?:_\w+|CAP|INFO\w*)?|COLORTERM|COLORFGBG|(?:NO|FORCE)_COLOR|CLICOLOR\w*|LC_\w+"
    r"|EDITOR|VISUAL|(?:MAN|GIT_)?PAGER|BROWSER|LESS(?:OPEN|CLOSE)?|MAIL|MOTD_SHOWN|HOSTNAME|REMOTEHOST"
    r"|TMPDIR|TMP|TTY|GPG_TTY|GPG_AGENT_INFO|KRB5CCNAME|SECURITYSESSIONID|SESSION_MANAGER|DESKTOP_SESSION"
    r"|(?:WAYLAND_)?DISPLAY|XAUTHORITY|WINDOWID|STY|DBUS_SESSION_BUS_\w+|XDG_(?:SESSION_\w+|RUNTIME_DIR|SEAT|VTNR)"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|MANAGERPID|GIT_ASKPASS|WT_SESSION|WT_PROFILE_ID|TMUX|ZELLIJ"
    r"|(?:SSH|SUDO|TMUX|ZELLIJ|MOSH|VSCODE|ITERM|KITTY|WEZTERM|ALACRITTY|GHOSTTY|KONSOLE|GNOME|VTE|STARSHIP|ATUIN"
    r"|DIRENV|_P9K|P9K|__CF|XPC)_\w+"
    # The shell hooks of environment managers. What they activate is in PATH and their other variables.
    r"|(?:PYENV|RBENV|NODENV|JENV|GOENV|MISE)_SHELL|PYENV_VIRTUALENV_(?:INIT|DISABLE_PROMPT)|NVM_CD_FLAGS|__MISE_\w+"
    r"|VIRTUAL_ENV_(?:DISABLE_)?PROMPT|CONDA_(?:SHLVL|PROMPT_MODIFIER)|_CE_\w+|FNM_MULTISHELL_PATH|DEBUGINFOD_URLS"
    r"|(?:MAN|INFO)PATH|XDG_(?:DATA|CONFIG)_DIRS|__LMOD_REF_COUNT_\w+|__MODULES_SHARE_\w+|\w+_modshare"
    # These address the daemon or Slurm. The profile that one of them selects is compared by content.
    r"|SLURMSERVE_(?:HOME|URL|TOKEN|CLUSTER|WEBHOOK\w*)|SRTSLURM_CONFIG|SLURM_(?:JWT|UMASK)"
)
# Set by a login session too, but also names that scripts give their parameters: `TEMP=0.7`, `WINDOW=60`.
_AMBIGUOUS_VARIABLES = frozenset(("COLUMNS", "LINES", "PROMPT", "LANG", "LANGUAGE", "HOST", "TEMP", "WINDOW"))
# Set by GitHub Actions, GitLab, Buildkite, CircleCI, Azure Pipelines, Jenkins, TeamCity or pytest.
_CI_VARIABLE = re.compile(
    r"CI|BUILDKITE|CIRCLECI|TF_BUILD|GH_TOKEN|TRACEPARENT|TRACESTATE|PYTEST_CURRENT_TEST"
    r"|(?:CI|GITHUB|ACTIONS|RUNNER|GITLAB|BUILDKITE|CIRCLE|JENKINS|HUDSON|TEAMCITY)_\w+"
    r"|BUILD_(?:ID|NUMBER|TAG|URL|DISPLAY_NAME|TIMESTAMP|CAUSE|USER\w*|BUILD\w+|SOURCE\w+|REASON|REQUESTED\w+)"
    r"|JOB_(?:NAME|BASE_NAME|URL|DISPLAY_URL)|RUN_\w*DISPLAY_URL|EXECUTOR_NUMBER|NODE_(?:NAME|LABELS)|WORKSPACE(?:_TMP)?"
    r"|GIT_(?:COMMIT|BRANCH|PREVIOUS_\w+)|AGENT_(?:ID|NAME|MACHINENAME|JOB\w+|\w+DIRECTORY)"
    r"|SYSTEM_(?:JOB|STAGE|PHASE|TASK|PLAN|TIMELINE|PIPELINE|ACCESS)\w+"
)
_EDITOR_DIRECTORY = re.compile(r"/\.(?:vscode|cursor)-server/")


def is_ignored(name_or_path: str, patterns: Collection[str]) -> bool:
    """Whether a pattern of `policy.ignored_inputs` matches."""
    return any(fnmatchcase(name_or_path, pattern.rstrip("/")) for pattern in patterns)


def is_session_variable(name: str) -> bool:
    return _SESSION_VARIABLE.fullmatch(name) is not None


def select_variables(
    env: Mapping[str, str], ignored: Collection[str] = (), referenced: Collection[str] = ()
) -> dict[str, str]:
    """A CI system's variable, or one of `_AMBIGUOUS_VARIABLES`, is selected only when its name is in `referenced`."""
    return {
        name: _normalize_search_path(value) if name.endswith("PATH") else value
        for name, value in env.items()
        if not (is_session_variable(name) or is_ignored(name, ignored))
        and (name in referenced or not (name in _AMBIGUOUS_VARIABLES or _CI_VARIABLE.fullmatch(name)))
    }


def _normalize_search_path(value: str) -> str:
    """A nested login shell repeats entries, and an editor's terminal adds its own."""
    return ":".join(dict.fromkeys(entry for entry in value.split(":") if not _EDITOR_DIRECTORY.search(entry)))
