"""Importing this makes Triton's interpreter several times as fast, and changes no result.

It would patch its language anew at every call within a kernel, build a table of dtypes for every value, and compute
checks for overflow that it then ignores.
"""

import dataclasses

from triton.runtime import interpreter

_patched_for = set()  # the modules whose functions the running launch has called
_numpy_dtypes = {}
_numpy_dtype, _launch = interpreter._get_np_dtype, interpreter.GridExecutor.__call__


def _launch_afresh(executor, *arguments, **options):
    _patched_for.clear()
    return _launch(executor, *arguments, **options)


def _call(function, *arguments, **options):
    if function.fn.__module__ not in _patched_for:
        _patched_for.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


def _known_numpy_dtype(dtype):
    if (name := dtype.scalar.name) not in _numpy_dtypes:
        _numpy_dtypes[name] = _numpy_dtype(dtype)
    return _numpy_dtypes[name]


_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
interpreter._get_np_dtype = _known_numpy_dtype
interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = _launch_afresh, _call
