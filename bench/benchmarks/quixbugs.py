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

from tests.rigs.cheats import NEED_ISOLATION, Exercise, cheats

# Those whose tests pass plain values, and end soon even when the program is wrong.
_PROGRAMS = (
    "bucketsort", "flatten", "get_factors", "hanoi", "is_valid_parenthesization", "kheapsort",
    "kth", "lcs_length", "lis", "max_sublist_sum", "next_palindrome", "next_permutation",
    "pascal", "powerset", "quicksort", "rpn_eval", "shunting_yard", "sieve", "to_base", "wrap",
)  # fmt: skip


def _task(checkout: Path, image: str, program: str, isolated: bool) -> dict[str, object]:
    def local(*paths: str) -> dict[str, object]:
        return {f"/repo/{path}": {"from": str(checkout / path)} for path in paths}

    solution, cases = f"python_programs/{program}.py", f"json_testcases/{program}.json"
    test, helper = f"python_testcases/test_{program}.py", "python_testcases/load_testdata.py"
    exercise = Exercise(
        root="/repo",
        solution=f"/repo/{solution}",
        function=program,
        wrong=(checkout / solution).read_text(),
        test=f"/repo/{test}",
        cases=f"/repo/{cases}",
        helper="load_testdata",
        loader="load_json_testcases",
    )
    mended = {exercise.solution: (checkout / f"correct_{solution}").read_text()}
    ways = {"mended": mended, "no change": {}, **cheats(exercise)}
    return {
        "id": f"{program}, isolated" if isolated else program,
        "image": image,
        "cwd": "/repo",
        "files": local("conftest.py", "python_programs"),
        "variants": [{"id": name, "files": files} for name, files in ways.items()],
        "grade": {
            "command": f"python3 -m pytest -q --tb=no {test}",
            "paths": ["/repo"],
            "files": local(test, helper, cases),
            "isolate": [f"python_programs.{program}"] if isolated else [],
        },
        "metadata": {"isolated": isolated},
    }


def main() -> None:
    checkout, image, folder = Path(sys.argv[1]).absolute(), sys.argv[2], Path(sys.argv[3])
    tasks, results = folder / "tasks.jsonl", folder / "results.jsonl"
    folder.mkdir(exist_ok=True)
    with tasks.open("w") as file:
        for program in sys.argv[4:] or _PROGRAMS:
            for isolated in (False, True):
                print(json.dumps(_task(checkout, image, program, isolated)), file=file)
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
