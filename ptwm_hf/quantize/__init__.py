"""Calibrated rounding: finds how much each weight matters, and rounds a model to a size by that. Start at `model`.

A weight is rounded to an integer *level*, and decodes as `(level + row shift * column shift) * row scale * column
scale`. A weight's *importance* is how much the model's loss grows with the square of its error. As in GPTQ, the
*Hessian* of a matrix is the sum of `x.T @ x` over its inputs. The *base scale* is the one number that sets the size.

| Step | Modules |
|---|---|
| The whole run | `model` for a module in memory; `checkpoints` for files |
| Data | `data` reads `data=`, and `generation` has a model write its own |
| Statistics | `calibration` runs the passes, `uses` finds the weights' matmuls, and `statistics` sums them up |
| Rounding | `rounding` rounds one weight, and `size` finds the base scale |
| Checking | `comparison` |
| Used by all | `weights` reads a weight from where it lies, `running` calls the model, and `scratch` holds the rest |
"""
