"""A drop-in for `onnxruntime.InferenceSession` that optimizes first."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import onnxruntime as ort

from normonnx.api.optimize import Settings, run_passes
from normonnx.choices import Target
from normonnx.errors import InputError
from normonnx.execute.library import has_cuda_kernels
from normonnx.execute.ort import CPU, CUDA, translating_errors, uses_kernels, with_kernels
from normonnx.graph.load import Model, ModelSource, load
from normonnx.graph.save import runnable
from normonnx.passes.report import NEAR_MISS, Action, Report

_NORM_FUSIONS = (
    "LayerNormFusion",
    "LayerNormFusionL1",
    "LayerNormFusionL2",
    "SimplifiedLayerNormFusion",
)
_FOLDS = ("ConvBNFusion", "ConvMulFusion", "MatMul_BatchNormalization_Fusion")


class Session(ort.InferenceSession):
    """Optimizes the model in memory, and runs it with the kernel library.

    With `validate`, `run` and `run_with_ort_values` also check each norm against the float64
    reference, and raise ValidationError if one is off. `report` says what was rewritten.
    """

    def __init__(
        self,
        model: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        validate: bool = False,
        *,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        target: str | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(validate, Sequence):
            raise InputError("the fourth argument is `validate`; pass provider_options by name")
        provider = _first_usable(providers)
        settings = Settings(Target(target or _target_for(provider)), in_session=provider == CPU)
        result = run_passes(load(model), settings)
        self.report = result.report
        disabled = {*(kwargs.get("disabled_optimizers") or ()), *_unsafe_optimizers(self.report)}
        kwargs |= {"disabled_optimizers": disabled, "provider_options": provider_options}
        # `set_providers` loads the model again, so a temporary file must live as long as this does.
        files = ExitStack()
        weakref.finalize(self, files.close)

        def load_into(session: ort.InferenceSession, stored: Model) -> ort.InferenceSession:
            options = sess_options or ort.SessionOptions()
            options = with_kernels(options) if uses_kernels(stored) else options
            source = files.enter_context(runnable(stored))
            with translating_errors("ONNX Runtime cannot load the model"):
                ort.InferenceSession.__init__(session, source, options, providers, **kwargs)
            return session

        load_into(self, result.stored)
        self._checker = None
        if validate:
            from normonnx.validation.per_norm import NormChecker

            blank = ort.InferenceSession.__new__(ort.InferenceSession)
            self._checker = NormChecker(result.stored, lambda tapped: load_into(blank, tapped))

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        outputs = super().run(output_names, input_feed, run_options)
        if self._checker:
            self._checker.check(input_feed)
        return outputs

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        outputs = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        if self._checker:
            self._checker.check(input_dict_ort_values)
        return outputs


def _first_usable(providers: Sequence[Any] | None) -> str:
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    usable = set(ort.get_available_providers()) - {"AzureExecutionProvider"}
    return next((name for name in names if name in usable), CPU)


def _target_for(provider: str) -> Target:
    """Tensors never travel to another device for the sake of a kernel."""
    if provider == CPU or (provider == CUDA and has_cuda_kernels()):
        return Target.KERNELS
    cause = "the CUDA kernels were not built" if provider == CUDA else f"{provider} has no kernels"
    warnings.warn(f"normonnx uses standard ops, because {cause}", RuntimeWarning, stacklevel=3)
    return Target.STANDARD


def _unsafe_optimizers(report: Report) -> list[str]:
    """ONNX Runtime would take near misses for norms, and make the folds that overflow."""
    left = [entry for entry in report.entries if entry.action is Action.LEFT]
    has_near_miss = any(each.kind == NEAR_MISS and "ReduceMean" in each.spelling for each in left)
    has_lossy_fold = any(each.detail.startswith("the folded") for each in left)
    return [*_NORM_FUSIONS * has_near_miss, *_FOLDS * has_lossy_fold]
