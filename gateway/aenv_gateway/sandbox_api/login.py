"""The SDKs run everything in a login shell, and Debian's /etc/profile starts the PATH afresh.

So the shell is started through one that notes the sandbox's PATH, and puts it back once the
profiles have run: before the system's folders, and after any that a profile has put first.
"""

import shlex
from collections.abc import Sequence

_SHELLS = ("/bin/bash", "/bin/sh")
_PUT_BACK = """
case :$PATH: in *:"$AENV_PATH":*) ;; *)
    PATH=:$PATH:
    AENV_FIRST=${PATH%%:/usr/local/bin:*}; AENV_FIRST=${AENV_FIRST%:/usr/local/sbin}
    AENV_FIRST=${AENV_FIRST%:}
    PATH=$AENV_FIRST:$AENV_PATH${PATH#"$AENV_FIRST"}; PATH=${PATH#:}; PATH=${PATH%:}
esac
unset AENV_PATH AENV_FIRST AENV_PUT_BACK
"""
_CALL = 'eval "${AENV_PUT_BACK-}"; '
_NOTE = f'export AENV_PATH="$PATH" AENV_PUT_BACK={shlex.quote(_PUT_BACK)}; '
_FOR_SCRIPT = _NOTE + 'exec "$0" "$@"'
_FOR_TERMINAL = _NOTE + f'PROMPT_COMMAND={shlex.quote(_CALL)}$PROMPT_COMMAND exec "$0" "$@"'


def keeping_path(argv: list[str]) -> list[str]:
    match argv:
        case [shell, "-l", "-c", script] if shell in _SHELLS:
            return [shell, "-c", _FOR_SCRIPT, shell, "-l", "-c", _CALL + script]
        case ["/bin/bash" as shell, "-i", "-l"]:
            return [shell, "-c", _FOR_TERMINAL, *argv]
    return argv


def as_given(argv: Sequence[str]) -> Sequence[str]:
    """The opposite of `keeping_path`."""
    match argv:
        case [_, "-c", wrapper, *words, last] if wrapper in (_FOR_SCRIPT, _FOR_TERMINAL):
            return [*words, last.removeprefix(_CALL)]
    return argv
