"""The training code. It needs only torch, transformers and pydantic, plus math-verify to grade maths."""
