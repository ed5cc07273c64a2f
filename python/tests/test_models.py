import checkpoints
import models_job
import ranks


def test_layers_and_models_on_up_to_four_ranks(tmp_path):
    for scheme in checkpoints.SCHEMES:
        checkpoints.write(scheme, tmp_path / "load_runs_quantised_checkpoints/4" / scheme)
    assert ranks.torchrun("models_job.py", 4, tmp_path).count("passed") == len(models_job.CHECKS)
