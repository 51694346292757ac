"""The timing by which a survey rates a node."""

import gc

from cluster.model.backends import microbench


def test_a_cpu_trial_keeps_the_weights_that_it_times():
    trial = microbench.cpu_trial(1)
    gc.collect()
    speed = trial()
    assert speed.bytes_per_s > 0 and speed.flops > 0
