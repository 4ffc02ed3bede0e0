"""Steps of a study, in a module that a worker process can import."""

import os


def labels_and_process(_net, _x, y):
    return {"label": y, "process": [os.getpid()]}


def total_and_process(cache, step, _net, _x, _y):
    return {"total": [sum(cache.result(step)["label"])], "process": [os.getpid()]}
