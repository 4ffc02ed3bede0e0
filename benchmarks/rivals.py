"""Each of our attacks, with its rivals set to the same steps and step size."""

from collections.abc import Callable
from functools import partial

import adv_lib.attacks as adv_lib
import foolbox
import torch
import torchattacks
from literal_rays import rays
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

import unfooled as uf

Rival = Callable[[nn.Module, Tensor, Tensor], Tensor]

OURS = {
    "fgsm": uf.attacks.FGSM(),
    "bim": uf.attacks.BIM(steps=10),
    "pgd": uf.attacks.PGD(steps=40),
    "apgd": uf.attacks.APGD(steps=100),
    "apgd-t": uf.attacks.APGDT(steps=100),
    "square": uf.attacks.Square(steps=1000),
    "deepfool": uf.attacks.DeepFool(steps=50),
    "fab": uf.attacks.FAB(steps=100),
    "fmn": uf.attacks.FMN(steps=100),
    "carlini-wagner": uf.attacks.CarliniWagner(steps=100, rounds=9),
    "boundary": uf.attacks.Boundary(steps=1000),
    "rays": uf.attacks.RayS(steps=5000),
    "hop-skip-jump": uf.attacks.HopSkipJump(steps=5100),  # as many queries as its rivals' 17 rounds make
}


def _foolbox(name: str, eps: float | None, **settings: object) -> Rival:
    def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
        return getattr(foolbox.attacks, name)(**settings).run(
            wrapped, x, y, **({} if eps is None else {"epsilon": eps})
        )

    return run


def _starts(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Other images, as ours start from: the rivals' default start, noise, fails on images of the class of noise."""
    same = model(x).argmax(1) == y[:, None]
    return x[torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(same, torch.inf).argmin(1)]


def _foolbox_by_decisions(name: str, steps: int) -> Rival:
    @torch.no_grad()
    def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
        return getattr(foolbox.attacks, name)(steps=steps).run(wrapped, x, y, starting_points=_starts(model, x, y))

    return run


@torch.no_grad()
def _art_hop_skip_jump(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import PyTorchClassifier

    settings = {"clip_values": (0, 1), "device_type": "gpu" if x.is_cuda else "cpu"}
    model.register_forward_pre_hook(lambda _, given: given[0].float())  # its bisection slips into float64
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), x.shape[1:], model(x[:1]).shape[1], **settings)
    attack, right = HopSkipJump(wrapped, 250, max_iter=17, verbose=False), model(x).argmax(1) == y
    found = attack.generate(x[right].cpu().numpy(), x_adv_init=_starts(model, x, y)[right].cpu().numpy())
    return x.index_put((right,), torch.from_numpy(found).to(x))


def _torchattacks(name: str, **settings: object) -> Rival:
    return lambda model, x, y: getattr(torchattacks, name)(model, **settings)(x, y)


def _autoattack(kind: type, **settings: object) -> Rival:
    return lambda model, x, y: kind(model, device=x.device, **settings).perturb(x, y)


def rivals(name: str, threat: uf.Threat, seed: int = 0) -> dict[str, Rival]:
    attack, eps = OURS[name], threat.radius
    steps = getattr(attack, "steps", 1)
    norm, p = type(threat).__name__, {"linf": float("inf"), "l2": 2, "l1": 1}[threat.norm]
    found: dict[str, Rival] = {}
    match name:
        case "fgsm":
            found["foolbox"] = _foolbox(f"{norm}FastGradientAttack", eps)
            if norm == "Linf":
                found["torchattacks"] = _torchattacks("FGSM", eps=eps)
        case "bim":
            found["foolbox"] = _foolbox(f"{norm}BasicIterativeAttack", eps, steps=steps, rel_stepsize=2 / steps)
            if norm == "Linf":
                found["torchattacks"] = _torchattacks("BIM", eps=eps, steps=steps, alpha=2 * eps / steps)
        case "pgd":
            size = (10 if norm == "L1" else 2.5) / steps
            kind = "SparseL1DescentAttack" if norm == "L1" else f"{norm}ProjectedGradientDescentAttack"
            found["foolbox"] = _foolbox(kind, eps, steps=steps, rel_stepsize=size, random_start=True)
            if norm != "L1":
                kind = "PGD" if norm == "Linf" else "PGDL2"
                found["torchattacks"] = _torchattacks(kind, eps=eps, steps=steps, alpha=size * eps)
            if norm == "Linf":
                found["adv-lib"] = partial(adv_lib.pgd_linf, ε=eps, steps=steps, relative_step_size=size)
        case "apgd":
            found["pyautoattack"] = _autoattack(APGDAttack, n_iter=steps, norm=norm, eps=eps, seed=seed)
            found["adv-lib"] = partial(adv_lib.apgd, eps=eps, norm=p, n_iter=steps, loss_function="ce")
            if norm != "L1":
                found["torchattacks"] = _torchattacks("APGD", norm=norm, eps=eps, steps=steps)
        case "apgd-t":
            found["pyautoattack"] = _autoattack(APGDAttack_targeted, n_iter=steps, norm=norm, eps=eps, seed=seed)
            if norm != "L1":
                found["torchattacks"] = _torchattacks("APGDT", norm=norm, eps=eps, steps=steps)
        case "fab":  # with a radius that nothing exceeds, they return the smallest change
            found["pyautoattack"] = _autoattack(FABAttack_PT, n_iter=steps, norm=norm, eps=1e9)
            found["adv-lib"] = partial(adv_lib.fab, norm=p, n_iter=steps)
        case "square":
            found["pyautoattack"] = _autoattack(SquareAttack, n_queries=steps, norm=norm, eps=eps, seed=seed)
            found["torchattacks"] = _torchattacks("Square", norm=norm, eps=eps, n_queries=steps)
        case "deepfool":
            found["foolbox"] = _foolbox(f"{norm}DeepFoolAttack", None, steps=steps)
            found["adv-lib"] = partial(adv_lib.df, steps=steps, norm=p)
            if norm == "L2":
                found["torchattacks"] = _torchattacks("DeepFool", steps=steps)
        case "fmn":
            size = 10.0 if norm == "Linf" else 1.0
            found["foolbox"] = _foolbox(f"{norm.replace('inf', 'Inf')}FMNAttack", None, steps=steps, max_stepsize=size)
            found["adv-lib"] = partial(adv_lib.fmn, norm=p, steps=steps, α_init=size)
        case "carlini-wagner":  # torchattacks has no search over c, so it is another attack
            found["foolbox"] = _foolbox("L2CarliniWagnerAttack", None, steps=steps, binary_search_steps=attack.rounds)
            found["adv-lib"] = partial(
                adv_lib.carlini_wagner_l2, max_iterations=steps, binary_search_steps=attack.rounds
            )
        case "boundary":
            found["foolbox"] = _foolbox_by_decisions("BoundaryAttack", steps)
        case "rays":
            found["the paper"] = partial(rays, queries=steps)
        case "hop-skip-jump":
            found["foolbox"], found["art"] = _foolbox_by_decisions("HopSkipJumpAttack", 17), _art_hop_skip_jump
    return found
