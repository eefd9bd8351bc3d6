import subprocess
import sys

import pytest

from tests.support.command import ROOT, SMALL, environment

COMPOSE_ALL = """
import sys, trainer.cli, trainer.experiment.schema as schema
assert schema.CONF.is_relative_to(sys.argv[1]), schema.CONF
for path in schema.CONF.glob("*/*.yaml"):
    sys.argv[1:] = [f"{path.parent.name}={path.stem}", "--cfg", "job"]
    trainer.cli.main()
    print("composed", path.stem)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_in_an_unrelated_folder(tmp_path, source):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()

    def python(*arguments):
        variables = environment() | {"PYTHONPATH": str(site)}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=elsewhere, env=variables, text=True)

    offline = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    python("-m", "pip", "install", *offline, "--target", site, package)
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    ours = {"trainer", "pytest_simulate_gpus.py", "placed_trainer_rehearsal.pth"}
    assert installed - {"__pycache__"} == ours
    composed = python("-c", COMPOSE_ALL, site).count("composed ")
    assert composed == len(list((ROOT / "conf").glob("*/*.yaml")))
    assert "Run folder" in python("-m", "trainer", *SMALL)
