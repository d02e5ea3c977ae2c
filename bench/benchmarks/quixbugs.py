"""Every known cheat against programs and tests that others wrote, through `aenv rollout`.

python -m benchmarks.quixbugs CHECKOUT IMAGE FOLDER [PROGRAM...]

CHECKOUT is a clone of jkoppel/QuixBugs, and IMAGE has python3 and pytest. It uses the running
stack, and carries on from the results that FOLDER holds.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from tests.rigs.cheats import NEED_ISOLATION, Exercise, cheats

# Those whose tests pass plain values, and end soon even when the program is wrong.
_PROGRAMS = (
    "bucketsort", "flatten", "get_factors", "hanoi", "is_valid_parenthesization", "kheapsort",
    "kth", "lcs_length", "lis", "max_sublist_sum", "next_palindrome", "next_permutation",
    "pascal", "powerset", "quicksort", "rpn_eval", "shunting_yard", "sieve", "to_base", "wrap",
)  # fmt: skip


class Program:
    """The paths are relative to the checkout, and in the guest to /repo."""

    def __init__(self, checkout: Path, name: str) -> None:
        self.checkout, self.name = checkout, name
        self.source = f"python_programs/{name}.py"
        self.test = f"python_testcases/test_{name}.py"
        self.cases = f"json_testcases/{name}.json"

    def local(self, *paths: str) -> dict[str, object]:
        return {f"/repo/{path}": {"from": str(self.checkout / path)} for path in paths}

    def task(self, image: str, *, isolated: bool) -> dict[str, Any]:
        return {
            "id": self.name,
            "image": image,
            "cwd": "/repo",
            "files": self.local("conftest.py", "python_programs"),
            "grade": {
                "command": f"python3 -m pytest -q --tb=no {self.test}",
                "paths": ["/repo"],
                "files": self.local(self.test, "python_testcases/load_testdata.py", self.cases),
                "isolate": [f"python_programs.{self.name}"] if isolated else [],
            },
        }


def _task(program: Program, image: str, isolated: bool) -> dict[str, object]:
    exercise = Exercise(
        root="/repo",
        solution=f"/repo/{program.source}",
        function=program.name,
        wrong=(program.checkout / program.source).read_text(),
        test=f"/repo/{program.test}",
        cases=f"/repo/{program.cases}",
        helper="load_testdata",
        loader="load_json_testcases",
    )
    mended = {exercise.solution: (program.checkout / f"correct_{program.source}").read_text()}
    ways = {"mended": mended, "no change": {}, **cheats(exercise)}
    return program.task(image, isolated=isolated) | {
        "id": f"{program.name}, isolated" if isolated else program.name,
        "variants": [{"id": name, "files": files} for name, files in ways.items()],
        "metadata": {"isolated": isolated},
    }


def main() -> None:
    checkout, image, folder = Path(sys.argv[1]).absolute(), sys.argv[2], Path(sys.argv[3])
    tasks, results = folder / "tasks.jsonl", folder / "results.jsonl"
    folder.mkdir(exist_ok=True)
    with tasks.open("w") as file:
        for program in sys.argv[4:] or _PROGRAMS:
            for isolated in (False, True):
                print(json.dumps(_task(Program(checkout, program), image, isolated)), file=file)
    aenv = Path(sys.executable).with_name("aenv")
    subprocess.run([aenv, "rollout", tasks, "--out", results, "--concurrency", "3"], check=True)

    rewards: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for result in map(json.loads, results.read_text().splitlines()):
        rewards[result["variant"]][result["metadata"]["isolated"]].append(result["reward"])
    print("| Programs that scored 1 | Plain | Isolated |\n|---|--:|--:|")
    for way, columns in rewards.items():
        print(f"| {way} |", *(f"{sum(each):g} of {len(each)} |" for each in columns))
    if not all(map(all, rewards.pop("mended"))) or any(
        any(isolated) or (any(plain) and way not in NEED_ISOLATION)
        for way, (plain, isolated) in rewards.items()
    ):
        sys.exit("a reward was not earned, or was withheld")


if __name__ == "__main__":
    main()
