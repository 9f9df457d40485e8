"""Work whose results must not depend on the number of ranks. `python ranked.py DATA MODEL FOLDER` stores them."""

import sys
from pathlib import Path

import torch

import qtempfusion as qtf
from qtempfusion.models.checkpoint import Checkpoint
from qtempfusion.training import journal, loop
from qtf_calibration import ranks
from qtf_calibration.descent import Descent

data, model, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
torch.set_num_threads(1)
loop.has_fast_bfloat16 = lambda device: False
journal._SAVE_EVERY_SECONDS = 0
minimize, gradients, stop_at = Descent.minimize, [], None


def recorded(self, *arguments):
    if self.step == stop_at:
        raise KeyboardInterrupt
    loss = minimize(self, *arguments)
    gradients.append(torch.cat([item.grad.flatten() for item in self._parameters if item.grad is not None]))
    return loss


def trained(function, *arguments, **options):
    gradients.clear()
    return function(*arguments, batch_size=2, **options), torch.stack(gradients)


Descent.minimize = recorded
config, results = Checkpoint.load(model).model.config, {}
# At so low a rate the weights stay put, and every step's gradients can be compared.
results["train"] = trained(qtf.train, data, folder / "slow", preset=config, steps=10, lr=1e-9)[1]
results["pretrain"] = trained(qtf.pretrain, data, folder / "sqs", preset=config, gaussians=64, steps=2, lr=1e-9)[1]

calibrated = qtf.calibrate(model, data, frames=6, run=folder / "run")
results["ranges"], results["scores"] = calibrated.model.state(), calibrated.report.model_dump()["scores"]
results["qat"] = trained(qtf.qat, calibrated, steps=10, lr=1e-12)[1]
results["eval"] = qtf.evaluate(data, model="tiny").summary()
qtf.infer(model, data, folder / "results.json")

whole = trained(qtf.train, data, folder / "whole", preset=config, steps=12)[0]
try:
    stop_at = 9
    trained(qtf.train, data, folder / "broken", preset=config, steps=12)
except KeyboardInterrupt:
    stop_at = None
resumed, last = trained(qtf.train, data, folder / "broken", preset=config, steps=12)
results["resumed"] = len(last), *(Checkpoint.load(item.checkpoint).model.state_dict() for item in (whole, resumed))
torch.save(results, folder / f"rank-{ranks.rank()}")
