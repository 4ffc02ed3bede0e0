import unfooled as uf


class UniformShifts(uf.evaluation.Stage):
    """Make each surviving image as dark, and then as light, as the threat allows."""

    name = "darkest and lightest"

    def run(self, state):
        for shift in -1, 1:
            index = state.judge.survivors
            state.judge.offer(index, state.judge.images[index] + shift)  # the judge projects it into the threat
