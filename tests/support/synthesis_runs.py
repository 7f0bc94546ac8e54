"""Runs that hold the built-in synthesis policy."""

import crossbeam


def create_built_in_policy_run(workdir, budget, method):
    config = crossbeam.get_config("synthesis")
    config.init_from = "builtin:synthesis"
    config.steps = 0
    config.search.budget = budget
    config.search.method = method
    return crossbeam.train(config, workdir)
