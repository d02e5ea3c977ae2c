"""Short ways to say things to a guest."""


def sh(box, script, **options):
    """The output of a script that must succeed."""
    result = box.exec(f"set -e -o pipefail; {script}", **options).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


def sh_each(boxes, script):
    runs = [box.exec(f"set -e -o pipefail; {script}") for box in boxes]
    results = [run.get() for run in runs]
    assert [result.exit_code for result in results] == [0] * len(boxes), results
    return [result.stdout.decode().strip() for result in results]


class Interpreter:
    """A Python process in the guest, whose variables exist only in its memory."""

    _LOOP = """
import hashlib, mmap, os, sys
for line in sys.stdin:
    try: print(eval(line), flush=True)
    except SyntaxError: exec(line); print(flush=True)
"""

    def __init__(self, process):
        self._process = process

    @classmethod
    def start(cls, box):
        return cls(box.spawn(["python3", "-S", "-c", cls._LOOP], stdin=True).get())

    def inherited_by(self, box):
        """The same process in a fork or a restore, with the answers so far passed over."""
        interpreter = Interpreter(box.process(self._process.id))
        interpreter("'caught up'", until=b"caught up\n")
        return interpreter

    def __call__(self, line, until=b"\n"):
        self._process.write(line + "\n").get()
        answer = b""
        for chunk in self._process.stream():
            answer += chunk.data
            if chunk.stream == "stdout" and answer.endswith(until):
                return answer.decode().strip()
        raise AssertionError(f"the interpreter exited: {answer.decode()}")
