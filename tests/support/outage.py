"""`support.jobs`, with a teacher that the last rank alone loses at step 4."""

import os
import runpy
from unittest import mock

from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.live import LiveTeacher


def wait(_teacher, step, _should_stop):
    if step == 4 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        raise TeacherUnavailable("The last rank has lost the teacher.")


if __name__ == "__main__":
    with mock.patch.object(LiveTeacher, "wait", wait):
        runpy.run_module("support.jobs", run_name="__main__")
