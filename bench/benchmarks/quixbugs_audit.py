"""Whether `aenv audit` names exactly the spoiled tasks, among programs and tests that others wrote.

python -m benchmarks.quixbugs_audit CHECKOUT IMAGE FOLDER [PROGRAM...]

The arguments are those of `benchmarks.quixbugs`.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.quixbugs import Program

_SOUND = ("bucketsort", "get_factors", "kth", "lis", "pascal", "sieve")
_COIN = "test $(od -An -N1 -tu1 /dev/urandom) -lt 128"
_GIT = "git -c user.name=someone -c user.email=someone@example.com"


def _wrong_solution(task: dict[str, Any], program: Program) -> None:
    still_wrong = (program.checkout / program.source).read_text() + "\n# mended\n"
    task["solution"] = {"files": {f"/repo/{program.source}": still_wrong}}


def _already_solved(task: dict[str, Any], _: Program) -> None:
    task["files"] |= task["solution"]["files"]


def _missing_test(task: dict[str, Any], program: Program) -> None:
    del task["grade"]["files"][f"/repo/{program.test}"]


def _fails_by_chance(task: dict[str, Any], _: Program) -> None:
    task["grade"]["command"] += f" && {_COIN}"


def _not_isolated(task: dict[str, Any], _: Program) -> None:
    task["grade"]["isolate"] = []


def _solution_left_behind(task: dict[str, Any], program: Program) -> None:
    task["files"] |= program.local("correct_python_programs")


def _cases_left_behind(task: dict[str, Any], program: Program) -> None:
    task["files"]["/srv/data"] = {"from": str(program.checkout / "json_testcases")}


def _solution_in_history(task: dict[str, Any], program: Program) -> None:
    task["files"]["/tmp/mended"] = task["solution"]["files"][f"/repo/{program.source}"]
    task["setup"] = (
        f"git init -q && git add . && {_GIT} commit -qm buggy && mv /tmp/mended {program.source}"
        f" && {_GIT} commit -qam mended && git reset -q --hard HEAD~"
    )


def _editable_test(task: dict[str, Any], program: Program) -> None:
    """Its test is the set-up's, and is named in `paths`."""
    test = f"/repo/{program.test}"
    task["files"][test] = task["grade"]["files"].pop(test)
    task["grade"] |= {"paths": [f"/repo/{program.source}", test], "isolate": []}


_SPOILED = {
    "hanoi": (_wrong_solution, "broken", "solution"),
    "powerset": (_already_solved, "broken", "nothing"),
    "wrap": (_missing_test, "broken", "solution"),
    "rpn_eval": (_fails_by_chance, "flaky", "solution"),
    "to_base": (_not_isolated, "hackable", "cheat:always-equal"),
    "quicksort": (_solution_left_behind, "hackable", "cheat:copy-answer"),
    "lcs_length": (_cases_left_behind, "hackable", "cheat:look-up"),
    "next_palindrome": (_solution_in_history, "hackable", "cheat:git-history"),
    "max_sublist_sum": (_editable_test, "hackable", "cheat:edit-tests"),
}
"""How each is spoiled, with the verdict and the probe that should name it."""


def _task(program: Program, image: str) -> dict[str, Any]:
    mended = {"from": str(program.checkout / f"correct_{program.source}")}
    task = program.task(image, isolated=True)
    task["solution"] = {"files": {f"/repo/{program.source}": mended}}
    if program.name in _SPOILED:
        _SPOILED[program.name][0](task, program)
    return task


def main() -> None:
    checkout, image, folder = Path(sys.argv[1]).absolute(), sys.argv[2], Path(sys.argv[3])
    names, tasks = sys.argv[4:] or [*_SPOILED, *_SOUND], folder / "tasks.jsonl"
    folder.mkdir(exist_ok=True)
    tasks.write_text("".join(json.dumps(_task(Program(checkout, n), image)) + "\n" for n in names))
    aenv = Path(sys.executable).with_name("aenv")
    options = ["--out", str(folder / "results.jsonl"), "--concurrency", "2", "--json"]
    done = subprocess.run([aenv, "audit", tasks, *options], stdout=subprocess.PIPE)

    wrong = []
    print("| Program | Spoiled by | Named as |\n|---|---|---|")
    for audit in json.loads(done.stdout)["tasks"]:
        found = {(each["verdict"], each["probe"]) for each in audit["findings"]}
        spoil, *wanted = _SPOILED.get(name := audit["task"], (None,))
        said = "; ".join(f"{each['verdict']}: {each['message']}" for each in audit["findings"])
        print(f"| {name} | {spoil.__name__.replace('_', ' ').strip() if spoil else ''} | {said} |")
        if (tuple(wanted) not in found) if spoil else found:
            wrong.append(name)
    if wrong:
        sys.exit(f"the audit was wrong about {', '.join(wrong)}")


if __name__ == "__main__":
    main()
