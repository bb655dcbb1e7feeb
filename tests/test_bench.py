"""The benchmark compares like with like, and its page says what the stored run says."""

import json
import shutil
import time
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
import torch

from add_nbs.errors import UserError
from add_nbs.experiments.speed import bench as benchmark
from add_nbs.experiments.speed import gpu, peers
from add_nbs.experiments.speed.bench import ROUNDS, as_text, bench, case_of, turns
from add_nbs.experiments.speed.cases import ALL_CASES, Case, batches, first_weights, table
from add_nbs.experiments.speed.large_tables import LARGE_TABLES
from add_nbs.experiments.speed.page import BENCH, publish, step_table
from add_nbs.experiments.speed.sampler import SAMPLER
from add_nbs.isolation import isolated
from add_nbs.networks.resnet import BayesResNet
from add_nbs.training.torch_engine import TorchEngine

TOP = Path(__file__).parents[1]


def named(net, read):
    """What `read` finds in each parameter of a stack, under the names that the peers use."""
    found = {"log_variance": net.likelihood.log_variance}
    for i, layer in enumerate(net.layers()):
        found |= {f"{name}{i}": getattr(layer, name) for name in ("mu", "logvar", "bias")}
    return {name: read(parameter).numpy(force=True).copy() for name, parameter in found.items()}


@pytest.mark.parametrize("models", [1, 2])
def test_jax_takes_the_same_step_as_the_torch_engine(models):
    jax = pytest.importorskip("jax")
    case, steps, rate, rng = Case(width=7, models=models), 3, 0.01, np.random.default_rng(0)
    nets = [BayesResNet(13, case.width, seed=seed) for seed in range(models)]
    for seed, net in enumerate(nets):
        net.start(logvar=-3.0, seed=seed)  # large enough for the noise to matter
        net.blocks[0].mu.data[0], net.blocks[0].logvar.data[0] = 0, -30  # and one weight row on the floor
    rows = batches(case)(steps)
    noise = rng.standard_normal((models, steps, case.batch * (2 * case.width + 1)), np.float32)
    draws = (
        piece for line in torch.tensor(noise).unbind(1) for piece in line.split(case.batch * case.width, 1)
    )
    engine = TorchEngine(
        nets,
        [table()] * models,
        range(models),
        torch.device("cpu"),
        lambda like: next(draws).reshape(like.shape),
    )
    start = named(engine.net, lambda p: p)
    assert {k: w.shape[1:] for k, w in start.items()} == {k: w.shape for k, w in first_weights(case).items()}
    states = [peers.first_state({k: w[i] for k, w in start.items()}) for i in range(models)]
    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    step = jax.jit(peers.over_models(lambda *arguments: peers.take_steps(*arguments, rate), models))

    for t in range(steps):
        momentum = state[1]
        state, losses = step(state, rows[:, t : t + 1], noise[:, t : t + 1])
        expected = engine.step(torch.tensor(rows[:, t]).long(), rate, 1.0)
        np.testing.assert_allclose(np.asarray(losses)[:, 0], expected, rtol=1e-5)
        np.testing.assert_allclose(state[3], engine.net.blocks[0].tau[:, 0], rtol=1e-4)
        for name, gradient in named(engine.net, lambda p: p.grad).items():
            theirs = (np.asarray(state[1][name]) - 0.9 * np.asarray(momentum[name])) / 0.1
            np.testing.assert_allclose(theirs, gradient, rtol=1e-3, atol=1e-5)
        for name, weights in named(engine.net, lambda p: p).items():
            np.testing.assert_allclose(state[0][name], weights, atol=rate / 100)


@pytest.mark.parametrize(
    ("engine", "stacked", "expected", "in_turn"),
    [("jax", 5, 5, False), ("jax", 30, 10, True), ("torch", 30, 30, False)],
)
def test_only_a_peer_gets_the_better_way_to_train_many(monkeypatch, engine, stacked, expected, in_turn):
    timed = []

    def timings(engine, case, *_):
        timed.append(case.models)
        return repeat({"us_per_model_step": 10 if case.models == 1 else stacked})

    monkeypatch.setattr(benchmark, "timings", timings)
    *_, many = turns(engine, [Case(models=20)], 0)
    assert (many["models"], many["us_per_model_step"], many.get("in_turn", False)) == (20, expected, in_turn)
    assert timed == {"jax": [20, 1], "torch": [20]}[engine]


@pytest.fixture
def pretend(monkeypatch):
    """A benchmark in which nothing is timed, and NumPyro fails."""
    order = []

    def isolated(function, engine, cases, least_seconds, device, variables):
        if engine == "numpyro":
            raise UserError("it diverged")
        micros = {"fused": 10.0, "torch": 900.0, "jax": 50.0}[engine] if device == "cpu" else 1.0
        for case in cases:
            for left in reversed(range(ROUNDS)):
                order.append((case, engine))
                timing = dict(us_per_model_step=micros + left, compile_seconds=1.0, device=device)
                yield dict(engine=engine, **case._asdict(), **timing)

    monkeypatch.setattr(benchmark, "isolated", isolated)
    monkeypatch.setattr(benchmark, "find_spec", lambda name: name == "jax")
    monkeypatch.setattr(benchmark, "version", lambda name: "1.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return order


def test_the_contenders_take_turns_within_each_case(pretend):
    list(bench())
    field = ["fused", "torch", "jax"]
    assert pretend == [(case, engine) for case in (Case(), Case(models=20)) for engine in field * ROUNDS]


def test_a_process_sleeps_until_its_next_turn(tmp_path, monkeypatch):
    (tmp_path / "stamps.py").write_text("import time\ndef two():\n    yield 0\n    yield time.time()")
    monkeypatch.syspath_prepend(tmp_path)
    process = isolated("stamps:two")
    next(process)
    time.sleep(0.1)
    asked = time.time()
    (stamp,) = process
    assert stamp >= asked


@pytest.mark.parametrize(
    ("installed", "words"), [(["jax"], "pip install numpyro"), (["jax", "numpyro"], "it diverged")]
)
def test_absent_and_failing_peers_are_left_out_with_a_remark(pretend, monkeypatch, installed, words):
    monkeypatch.setattr(benchmark, "find_spec", lambda name: name in installed)
    remarks = []
    records = list(bench(all_cases=True, say=remarks.append))
    assert {r["engine"] for r in records} == {"fused", "torch", "jax"}
    assert [case_of(r) for r in records if r["engine"] == "fused"] == ALL_CASES
    assert {r["prior"] for r in records if r["engine"] == "jax"} == {"ard-add"}
    assert words in "\n".join(remarks)
    assert ["jax", "50.0", "5.00", "1.0"] in [line.split() for line in as_text(records).splitlines()]


def test_a_gpu_is_timed_too_and_is_no_peer_of_one_core(pretend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    records = list(bench())
    on_gpu = [(r["engine"], r["models"], r["clock"], r["hardware"]) for r in records if r["device"] == "cuda"]
    assert on_gpu == [("torch", models, "wall", "A GPU") for models in (1, 20)]
    assert set(step_table(records)["fastest other / fused"]) == {"**5.00**"}


@pytest.mark.gpu
def test_the_torch_engine_is_timed_on_a_real_gpu():
    records = list(bench(0.01, engines=["torch"]))
    assert [r["device"] for r in records] == ["cpu", "cuda", "cpu", "cuda"]


def test_the_gpu_benchmark_says_each_figure_at_once_and_gives_up_on_the_slow(monkeypatch, tmp_path):
    (tmp_path / "contenders.py").write_text(
        "import time\n"
        "def timings(engine, sizes, *_):\n"
        "    for n in sizes:\n"
        "        time.sleep(1000 * (engine == 'torch' and n > 1))\n"
        "        yield dict(engine=engine, fits=n, us_per_fit_step={'triton': 2.0, 'torch': 6.0}[engine])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu, "isolated", lambda _, *job, **how: isolated("contenders:timings", *job, **how))
    monkeypatch.setattr(gpu, "why_no_kernels", lambda *_: None)
    monkeypatch.setattr(gpu, "PATIENCE", 2.0)
    remarks = []
    records = gpu.gpu_bench("cpu", [1, 20], say=remarks.append)
    first = next(records)
    assert remarks[-1] == "triton, 1 at once: 2.00 µs a step for each fit"
    table = gpu.as_table([first, *records])
    assert "| 1 | 2.00 | 6.00 (3.0 times) | given up |\n| 20 | 2.00 | given up | given up |" in table
    assert "Gave up on CUDA graphs. Its process gave no answer within 2 s." in remarks
    assert "Gave up on JAX" in remarks[-1] and "KeyError" in remarks[-1]


def test_an_unknown_engine_is_refused():
    with pytest.raises(UserError, match="fused, torch, jax.*'flax'"):
        next(bench(engines=["flax"]))


def test_a_failed_process_says_why():
    with pytest.raises(UserError, match="ValueError: invalid literal"):
        list(isolated("builtins:int", "many"))


@pytest.mark.parametrize("measured", [BENCH, SAMPLER, LARGE_TABLES], ids=lambda measured: measured.name)
def test_the_page_is_current(measured):
    page = (TOP / "docs" / f"{measured.page}.md").read_text(encoding="utf-8")
    assert page == measured.shown(page, measured.stored(TOP)), "remake it with the command in the page"


def test_a_new_run_changes_the_measured_part_only(pretend, tmp_path):
    (tmp_path / "figures" / "results").mkdir(parents=True)
    (tmp_path / "figures" / "results" / "bench.json").write_text(json.dumps(list(bench(all_cases=True))))
    (tmp_path / "docs").mkdir()
    old = Path(shutil.copy(TOP / "docs" / "speed.md", tmp_path / "docs")).read_text(encoding="utf-8")
    picture, _, page = publish(tmp_path)
    new = page.read_text(encoding="utf-8")
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "| structured horseshoe | 500 | 32 | 20 | 10.0 | 900 |  | **90.00** |" in new
    assert BENCH.shown(new, BENCH.stored(TOP)) == old
