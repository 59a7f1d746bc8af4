import pytest

from normonnx.execute.ort import newest_opset


@pytest.fixture(autouse=True)
def skip_what_the_baseline_cannot_load(request):
    given = getattr(request.node, "callspec", None)
    wants_op = given and (given.params.get("kind"), given.params.get("form")) == ("rms", "op")
    if wants_op and newest_opset() < 23:
        pytest.skip("this ONNX Runtime is older than RMSNormalization")
