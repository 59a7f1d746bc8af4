"""Two small networks, spelled as PyTorch exports them, with neighbours that ONNX Runtime fuses."""

import numpy as np
from support import noise, parse, positive

_WIDTH, _BLOCKS = 16, 2


def _repeated(block, weights):
    """The text and weights of each block, with its number in place of `#`."""
    text, arrays = "", {}
    for n in range(_BLOCKS):
        text += block.replace("#", str(n)).replace("@", str(n + 1))
        for seed, (name, shape) in enumerate(weights.items()):
            draw = positive if name.startswith("scale") else noise
            arrays[f"{name}{n}"] = draw(*shape, seed=10 * n + seed)
    return text, arrays


def unet():
    """Residual blocks of GroupNorm, SiLU and Conv, which each add a projected time embedding."""
    block = """
        size# = Shape(h#) groups# = Reshape(h#, grouped)
        unit# = InstanceNormalization(groups#, ones, zeros) back# = Reshape(unit#, size#)
        scaled# = Mul(back#, scale#) norm# = Add(scaled#, bias#)
        gate# = Sigmoid(norm#) silu# = Mul(norm#, gate#)
        conv# = Conv<pads=[1,1,1,1]>(silu#, kernel#, shift#)
        product# = MatMul(embedding, matrix#) projected# = Add(product#, offset#)
        planes# = Unsqueeze(projected#, spatial) timed# = Add(conv#, planes#) h@ = Add(timed#, h#)
    """
    per_channel = _WIDTH, 1, 1
    weights = {"scale": per_channel, "bias": per_channel, "kernel": (_WIDTH, _WIDTH, 3, 3)}
    weights |= {"shift": (_WIDTH,), "matrix": (_WIDTH, _WIDTH), "offset": (_WIDTH,)}
    text, arrays = _repeated(block, weights)
    image = f"float[N,{_WIDTH},H,W]"
    graph = f"""g ({image} h0, float[N,{_WIDTH}] time) => ({image} h{_BLOCKS}) {{
        gate = Sigmoid(time) embedding = Mul(time, gate) {text} }}"""
    constants = {"grouped": [0, 4, -1], "ones": np.ones(4), "zeros": np.zeros(4), "spatial": [2, 3]}
    return parse(graph, **constants, **arrays)


def transformer():
    """Blocks of attention and a GELU perceptron, each with a residual and a LayerNorm."""
    block = """
        q# = MatMul(h#, query#) k# = MatMul(h#, key#) turned# = Transpose<perm=[0,2,1]>(k#)
        raw# = MatMul(q#, turned#) scores# = Div(raw#, four) weights# = Softmax(scores#)
        mixed# = MatMul(weights#, h#) first# = Add(mixed#, h#)
        norm# = LayerNormalization(first#, scale#, bias#)
        product# = MatMul(norm#, up#) wide# = Add(product#, shift#)
        inner# = Div(wide#, root) erf# = Erf(inner#) gate# = Add(erf#, one)
        gated# = Mul(wide#, gate#) gelu# = Mul(gated#, half)
        narrow# = MatMul(gelu#, down#) biased# = Add(narrow#, offset#) second# = Add(biased#, norm#)
        h@ = LayerNormalization(second#, scale_last#, bias_last#)
    """
    weights = dict.fromkeys(["query", "key", "up", "down"], (_WIDTH, _WIDTH))
    vectors = "scale", "bias", "shift", "offset", "scale_last", "bias_last"
    text, arrays = _repeated(block, weights | dict.fromkeys(vectors, (_WIDTH,)))
    tokens = f"float[N,T,{_WIDTH}]"
    graph = f"g ({tokens} h0) => ({tokens} h{_BLOCKS}) {{ {text} }}"
    return parse(graph, four=4.0, root=2**0.5, one=1.0, half=0.5, **arrays)
