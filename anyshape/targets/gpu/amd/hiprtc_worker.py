"""The child process that runs hipRTC, which answers some inputs by aborting.

It is run as a script and imports nothing of anyshape, so that it starts quickly. Requests and replies are pickles.
A reply is a pair: whether all went well, and the result or the complaint. The first says which hipRTC this is.
"""

import os
import pickle
import signal
import sys
from typing import Any


def _identity(hiprtc: Any) -> str:
    """hiprtcVersion stays the same from release to release, so the library's file has to tell them apart."""
    version = hiprtc.hiprtcVersion()[1:]
    try:
        with open("/proc/self/maps") as maps:
            paths = {line.split(maxsplit=5)[-1].strip() for line in maps if "libhiprtc" in line}
    except OSError:
        paths = set()
    return str([version, *((path, os.path.getsize(path), os.path.getmtime(path)) for path in sorted(paths))])


def _compile(hiprtc: Any, options: list[str], source: str) -> tuple[bool, bytes | str]:
    status, program = hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], [])
    if int(status):
        return False, status.name
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])
        if int(status):
            log = bytearray(hiprtc.hiprtcGetProgramLogSize(program)[1] + 1)
            hiprtc.hiprtcGetProgramLog(program, log)
            return False, f"{status.name}\n" + log.rstrip(b"\0").decode(errors="replace")
        code = bytearray(hiprtc.hiprtcGetCodeSize(program)[1])
        (status,) = hiprtc.hiprtcGetCode(program, code)
        return (False, status.name) if int(status) else (True, bytes(code))
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the compiler prints must not land among the replies

    def reply(answer: object) -> None:
        pickle.dump(answer, replies)
        replies.flush()

    sys.path[:], library = pickle.load(sys.stdin.buffer)
    try:
        from rocm.bindings import hiprtc
        from rocm.bindings.util import paths

        paths.get_library_path = lambda *_: os.fsencode(library)  # the parent has chosen it
        reply((True, _identity(hiprtc)))
    except RuntimeError as error:
        return reply((False, f"ROCm's hipRTC is missing: install it, or set ROCM_PATH to where it is ({error})"))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        reply(_compile(hiprtc, *pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main()
