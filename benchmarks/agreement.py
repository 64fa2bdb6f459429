"""Whether contenders computed the same thing. `agreement.py DEVICE NETWORK` checks a network."""

import sys

import numpy as np
from cases import NETWORKS, Array, Case, make_inputs

# In each layer, rounding sends a few in a million activations to the other side of a kink. The
# gradients move by the square root of their share, about 1%. Another network's would be 100% off.
KINKED_TOLERANCE = 0.05


class DisagreementError(Exception):
    pass


def check_elements(case: Case, what: str, ours: Array, theirs: Array) -> None:
    """Every element counts. Rounding scales with a sum's terms, so the mean size is allowed too."""
    tolerance = 2e-2 if case.dtype == "float16" else 2e-3
    a, b = ours.astype(np.float32), theirs.astype(np.float32)
    if wrong := np.sum(~(np.abs(a - b) <= tolerance * (np.abs(b) + np.abs(b).mean()))):
        raise DisagreementError(
            f"{what}, in {wrong} of {a.size} elements, by up to {np.abs(a - b).max()}."
        )


def check_agreement(case: Case, form: str, theirs: list[Array], ours: list[Array]) -> None:
    """A network's gradients jump at kinks, so here they need only agree in norm, which shows that
    the peer does the same work. `check_network` compares their elements.
    """
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        what = f"{case}: {form} disagrees on {f'gradient {i - 1}' if i else 'the result'}"
        if a.shape != b.shape:
            raise DisagreementError(f"{what}, which is {b.shape} and not {a.shape}.")
        if i == 0 or case not in NETWORKS:
            check_elements(case, what, a, b)
        elif not (error := np.linalg.norm(a - b) / np.linalg.norm(b)) <= KINKED_TOLERANCE:
            raise DisagreementError(f"{what}, by {error:.1%} of its norm.")


def check_network(case: Case, device: str) -> None:
    """Compares every element with PyTorch's, with both on the same side of every kink."""
    import with_pullback
    import with_torch
    from kinks import paired_step

    networks = with_pullback.network(case, device), with_torch.network(case, "cpu")
    for name, ours, theirs in paired_step(*networks, make_inputs(case)[0], device):
        check_elements(case, f"{case}: PyTorch disagrees on {name}", ours, theirs)


if __name__ == "__main__":
    check_network(next(case for case in NETWORKS if case.name == sys.argv[2]), sys.argv[1])
