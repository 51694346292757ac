"""The GPU benchmark's own code, at toy size."""

import torch

from benchmarks import gpu
from tests.gpu import DEVICE
from tests.support import tiny

SIZES = tiny.SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 1}
TOY = gpu.Workload(SIZES, batches=(2,), prompt_tokens=5, new_tokens=2, repeats=1)


def test_each_system_is_timed_and_agrees_with_transformers():
    theirs, *ours = rows = list(gpu.measure(TOY, DEVICE, "float16"))
    assert theirs.system == "Transformers"
    assert [row.system for row in ours] == ["Stagecoach", "Stagecoach, no graphs"]
    assert all(row.prompt_s > 0 and row.total_s > 0 for row in rows)
    assert all(row.logprob_error < 0.01 for row in ours)


def test_the_report_gives_rates(capsys):
    gpu.report(iter([gpu.Row("Stagecoach", 2, 0.01, 0.51, 0.25)]), TOY)
    assert capsys.readouterr().out.endswith("| Stagecoach | 2 | 1,000 | 4 | 0.250 |\n")


def test_each_quantized_product_is_timed_and_agrees_with_torch():
    toy = gpu.PRODUCTS._replace(shapes=((8, 40),), rows=(2,), weights=1, repeats=1)
    rows = list(gpu.measure_products(toy, DEVICE, "float16"))
    assert [row.weights for row in rows] == list(toy.schemes)
    assert all(row.ours_s > 0 and row.torch_s > 0 and row.error < 0.01 for row in rows)


def test_the_report_of_products_gives_speed_ups_and_bandwidth(capsys):
    gpu.report_products(iter([gpu.ProductRow("int4", (8, 40), 2, 10**7, 1e-5, 3e-5, 0.001)]))
    assert capsys.readouterr().out.endswith("| 8, 40 | 2 | 10.0 | 30.0 | 3.00 | 1,000 | 0.0010 |\n")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main([]) == 1
    assert "There is no GPU" in capsys.readouterr().out
