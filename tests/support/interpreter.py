"""Changes to Triton's interpreter, which runs the kernels' tests on a CPU."""

import dataclasses

from triton.runtime import interpreter


def sum_products_in_order():
    """Makes `tl.dot` round an element alike wherever it lies in its tile, as a GPU does.

    The interpreter takes NumPy's BLAS, whose kernels for AVX2 do not. Tests that compare bits would depend on the CPU.
    """

    def create_dot(self, left, right, accumulator, input_precision, max_num_imprecise_acc):
        total = accumulator.data.copy()
        columns, rows = left.data.astype(total.dtype), right.data.astype(total.dtype)
        for index in range(columns.shape[-1]):
            total += columns[..., :, index, None] * rows[..., None, index, :]
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def speed_up_interpreter():
    """Leaves out two kinds of work that change no result, and take most of its time."""
    _patch_language_once_per_launch()
    # It follows each integer sum and product with a test for overflow, whose result only its debug mode reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_per_launch():
    """The interpreter searches `triton.language` for what to replace at every call of a helper, such as `tl.sum`."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_language_once(function):
        module = function.__globals__["__name__"]
        if module in patched_for:
            return None  # Only a launch, whose call is the first, uses the result.
        patched_for.add(module)
        return patch_language(function)

    def launch_afresh(self, *args, **kwargs):
        patched_for.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_afresh
