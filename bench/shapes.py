"""The parameter shapes of well-known models."""

import math


def elements(shapes: list[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def resnet50() -> list[tuple[int, ...]]:
    """161 tensors, 25,557,032 elements."""
    shapes: list[tuple[int, ...]] = []

    def convolution(inputs: int, outputs: int, size: int) -> None:
        shapes.extend([(outputs, inputs, size, size), (outputs,), (outputs,)])

    convolution(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolution(channels, width, 1)
            convolution(width, width, 3)
            convolution(width, 4 * width, 1)
            if block == 0:
                convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def thin_resnet50() -> list[tuple[int, ...]]:
    """An eighth of each tensor."""
    return [(first // 8, *rest) for first, *rest in resnet50()]


def gpt2(width: int = 768, layers: int = 12) -> list[tuple[int, ...]]:
    """By default GPT-2 small: 148 tensors, 124,439,808 elements."""
    norm: list[tuple[int, ...]] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[tuple[int, ...]]:
        return [(inputs, outputs), (outputs,)]

    attention = [*norm, *linear(width, 3 * width), *linear(width, width)]
    mlp = [*norm, *linear(width, 4 * width), *linear(4 * width, width)]
    return [(50257, width), (1024, width), *layers * (attention + mlp), *norm]
