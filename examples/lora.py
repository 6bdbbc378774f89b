"""Teach a frozen, quantized Llama a sentence, by training a low-rank adapter with JAX.

Gradients flow back through every quantized weight, and none of them is ever held as a dense matrix.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import arrayops as ao
import checkpoint
from generate import DEFAULT_MODEL, Parser, generate, printable, reply
from llama import Array, Llama, Weights

Adapter = list[tuple[Array, Array]]  # For each layer, the two factors beside its attention's output.


def new_adapter(weights: Weights, rank: int) -> Adapter:
    """The second factors start at zero, so the model starts unchanged."""
    shapes = [layer.output.weight.shape for layer in weights.layers]
    return [
        (jax.random.normal(jax.random.key(i), (k, rank)) / k**0.5, jnp.zeros((rank, n)))
        for i, (k, n) in enumerate(shapes)
    ]


def adapted(weights: Weights, adapter: Adapter) -> Weights:
    layers = (
        layer._replace(output=layer.output._replace(factors=factors))
        for layer, factors in zip(weights.layers, adapter, strict=True)
    )
    return weights._replace(layers=tuple(layers))


def train(
    model: Llama, tokens: Sequence[int], given: int, rank: int, rate: float
) -> Iterator[tuple[float, Adapter]]:
    """Steps of Adam on the likelihood of the tokens after the first `given`: each one's loss and result."""
    inputs, targets = jnp.asarray(tokens[:-1]), jnp.asarray(tokens[given:])

    def loss(adapter: Adapter, weights: Weights) -> Array:
        pasts = model.empty_cache(len(inputs)).layers
        logits, _ = model.forward(
            adapted(weights, adapter), pasts, inputs, 0, len(inputs), slice(given - 1, None)
        )
        return -jnp.take_along_axis(ao.log_softmax(logits), targets[:, None], axis=1).mean()

    def step(adapter: Adapter, moments: Any, weights: Weights, count: int) -> Any:
        value, slopes = jax.value_and_grad(loss)(adapter, weights)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], slopes)
        second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], slopes)
        size = rate * (1 - 0.99**count) ** 0.5 / (1 - 0.9**count)
        adapter = jax.tree.map(lambda a, m, v: a - size * m / (v**0.5 + 1e-8), adapter, first, second)
        return value, adapter, (first, second)

    adapter, jitted = new_adapter(model.weights, rank), jax.jit(step)
    moments = (jax.tree.map(jnp.zeros_like, adapter),) * 2
    for count in itertools.count(1):
        value, adapter, moments = jitted(adapter, moments, model.weights, count)
        yield float(value), adapter


def run(options: argparse.Namespace) -> None:
    if min(options.rank, options.steps) < 1:
        raise ValueError("--rank and --steps must be at least 1")
    model, tokenizer = checkpoint.load(options.model, jnp, options.format, "full")
    prompt = tokenizer.encode(options.prompt, chat=False)
    answer = tokenizer.encode(options.prompt + options.answer, chat=False)
    if not prompt or answer[: len(prompt)] != prompt or len(answer) == len(prompt):
        raise ValueError(
            "--prompt and --answer must each have tokens of their own: start --answer with a space"
        )

    def show(when: str, model: Llama) -> None:
        tokens = generate(model, prompt, len(answer) - len(prompt), tokenizer.stops)
        print(printable(f"{when}: {options.prompt}{''.join(reply(tokenizer, tokens))}"))

    show("before", model)
    steps = train(model, answer, len(prompt), options.rank, options.rate)
    for number in range(1, options.steps + 1):
        value, adapter = next(steps)
        print(f"step {number}: loss {value:.4f}", flush=True)
    show("after", Llama(jnp, model.config, adapted(model.weights, adapter), "full"))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a hub id, a folder or a GGUF file")
    add("--format", default="q4_0", type=str.lower, help="for dense weights")
    add("--prompt", default="The capital of France is", help="how the sentence starts")
    add("--answer", default=" a small island where the penguins keep bees.", help="how it should go on")
    add("--rank", default=4, type=int, help="of the adapter")
    add("--steps", default=20, type=int, help="of training")
    add("--rate", default=3e-3, type=float, help="Adam's learning rate")
    try:
        run(parser.parse_args(arguments))
    except (NotImplementedError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
