"""Q-TempFusion's Table A1 on simulated scenes: three fusions, each fine-tuned equally from the shipped detector."""

from functools import partial
from pathlib import Path

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import qtempfusion as qtf
from benchmarks.common import Rows, in_turns, kept, training_drive
from benchmarks.detector import scored_drive, tuning_drive
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.workflow.task import to_tensors
from qtf_engines.deployment import Deployment
from qtf_engines.examples import examples_of
from qtf_engines.onnx_session import OnnxSession

_FUSIONS = {"concatenation": "tiny", "deformable": "tiny+deformable", "self-attention": "tiny+self-attention"}
_STEPS = 300


def _deployed(scratch: Path, name: str) -> tuple[Path, Deployment]:
    def train(path: Path) -> None:
        qtf.train(training_drive(scratch), path, init="tiny", preset=_FUSIONS[name], steps=_STEPS, seed=1)

    def deploy(path: Path) -> None:
        qtf.export(qtf.qat(qtf.calibrate(checkpoint, tuning_drive(scratch))), path, trt=True)

    checkpoint = kept(scratch / f"{name}.safetensors", train)
    return checkpoint, Deployment(kept(scratch / name, deploy))


def table(scratch: Path) -> Rows:
    """The latencies of all are taken together at the end, in turns."""
    models, data = {name: _deployed(scratch, name) for name in _FUSIONS}, scored_drive(scratch).root
    rows, runs = {}, {}
    for name, (checkpoint, deployment) in models.items():
        inputs = examples_of(deployment)[-1].tensors(deployment.manifest["inputs"])
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            Checkpoint.load(checkpoint).model(**to_tensors(inputs))
        for bits, graph, model in ((32, "fp32", checkpoint), (8, "int8", deployment.folder)):
            results = kept(scratch / f"{name}-{bits}.json", lambda path, model=model: qtf.infer(model, data, path))
            against = scratch / f"{name if bits == 8 else 'concatenation'}-32.json"
            result = qtf.evaluate(data, results=results, against=None if against == results else against)
            change = result.against and "{:+.4f} ({:+.4f} to {:+.4f})".format(result.against[1], *result.against[2])
            runs[name, bits] = partial(OnnxSession(deployment.onnx(graph)), inputs)
            rows[name, bits] = {
                "Fusion": name,
                "Bits": str(bits),
                "mAP": f"{result.scores.mean_ap:.4f}",
                "NDS": f"{result.scores.nd_score:.4f}",
                "NDS change (95% interval)": change or "",
                "Multiply-adds": f"{counter.get_total_flops() / 2e9:.2f} G",
                "int8 in the plan": f"{deployment.manifest['engine']['plan']['int8_share']:.1%}" * (bits == 8),
            }
    for key, seconds in in_turns(runs, 30).items():
        yield rows[key] | {"CPU ms": f"{1000 * seconds:.0f}"}
