import pytest
import torch
from safetensors.torch import load_file

import qtempfusion as qtf
from qtempfusion.models.checkpoint import BUILT_IN, Checkpoint
from qtempfusion.training import journal
from qtempfusion.training.clips import ClipStream
from qtf_calibration.descent import Descent


def test_a_batch_gives_each_frame_what_it_would_get_alone(drive, spec):
    model = Checkpoint.load(BUILT_IN).model
    pairs = next(ClipStream(drive, drive.scenes, spec, batch_size=2, seed=0).batches())
    singles = ClipStream(drive, drive.scenes, spec, batch_size=1, seed=0).batches()
    with torch.no_grad():
        alone = torch.cat([model(**next(singles).inputs)["heatmap"] for _ in range(2)])
        torch.testing.assert_close(model(**pairs.inputs)["heatmap"], alone, atol=1e-3, rtol=1e-3)


def test_training_learns_and_an_interrupted_run_resumes_to_the_same_weights(drive_path, tmp_path, monkeypatch):
    options = {"steps": 14, "batch_size": 1}
    whole = qtf.train(drive_path, tmp_path / "whole", **options)
    assert sum(whole.losses[-3:]) < 0.8 * sum(whole.losses[:3])

    minimize = Descent.minimize

    def interrupted(self, *arguments):
        if self.step == 10:
            raise KeyboardInterrupt
        return minimize(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(journal, "_SAVE_EVERY_SECONDS", 0)
        patch.setattr(Descent, "minimize", interrupted)
        with pytest.raises(KeyboardInterrupt):
            qtf.train(drive_path, tmp_path / "broken", **options)
    with pytest.raises(qtf.QtfError, match=r"other settings \(lr\)"):
        qtf.train(drive_path, tmp_path / "broken", lr=1e-3, **options)
    qtf.train(drive_path, tmp_path / "broken", **options)
    torch.testing.assert_close(load_file(tmp_path / "broken"), load_file(tmp_path / "whole"), atol=1e-5, rtol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "broken.logs", "whole", "whole.logs"]
    (events,) = (tmp_path / "whole.logs").iterdir()
    assert events.read_bytes().count(b"loss") == 14

    assert "NOT a held-out score: 4 of these 5" in qtf.evaluate(drive_path, model=whole.checkpoint).notes[1]
    with pytest.raises(qtf.QtfError, match="exists"):
        qtf.train(drive_path, whole.checkpoint, **options)
