"""Runs the `ptwm-hf` command in this process."""

import contextlib
import io
import json
import sys
from unittest import mock

import pytest

from ptwm_hf.cli import main


def command(*arguments, status=0):
    said = io.StringIO()
    line = mock.patch.object(sys, "argv", ["ptwm-hf", *map(str, arguments)])
    with line, contextlib.redirect_stdout(said), contextlib.redirect_stderr(said), pytest.raises(SystemExit) as exit_:
        main()
    assert exit_.value.code == status, said.getvalue()
    return json.loads(said.getvalue()) if "--json" in arguments else said.getvalue()
