import json

import pytest
import yaml

import rlplug
from rlplug.config.values import describe


@pytest.fixture
def record(tmp_path):
    """Writes a run whose evaluations are `curve`."""

    def write(name, curve, *overrides, status="finished", tokens=100, info=(), **settings):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        config = rlplug.configure(*overrides, run_dir=folder, **settings)
        (folder / "config.yaml").write_text(yaml.safe_dump(describe(config), sort_keys=False))
        (folder / "run.json").write_text(
            json.dumps(
                {
                    "format": 1,
                    "status": status,
                    "data": {"hashes": {}},
                    "plugins": {},
                    "may_change": config.may_change(),
                }
                | dict(info)
            )
        )
        costs = {"tokens/generated": tokens, "time/step": 30}
        rows = [{"step": n, "eval/reward": x, "tokens/total": tokens * n} | costs for n, x in enumerate(curve)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return write
