"""A user's attack joins a run, meets the same judge, and counts in the worst case."""

from functools import partial
from types import SimpleNamespace

import foolbox
import numpy as np
import pytest
import torch
import torchattacks
from toys import by_image, exact_distances, labelled, linear, run, value

import brittle
from brittle import BrittleError
from brittle.core.fingerprints import code_fingerprint

MODEL = linear()
DATA = labelled(MODEL, 60)
ROBUST = exact_distances(MODEL, *DATA, "linf") > 0.005


def with_foolbox(model, images, labels, eps):
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=images.device)
    return foolbox.attacks.LinfPGD(rel_stepsize=0.2)(wrapped, images, labels, epsilons=eps)[1]


def with_torchattacks(model, images, labels, eps):
    return torchattacks.PGD(model, eps, eps / 4, 10)(images, labels)


def one_class(model, images, labels, eps, label):
    examples = torchattacks.FGSM(model, eps)(images, labels)
    return torch.where((labels == label).view(-1, 1, 1, 1), examples, images)


def own(attacks, studies=(), **arguments):
    return run(MODEL, DATA, studies, attacks=attacks, **{"eps": 0.005} | arguments)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("attack", [with_foolbox, with_torchattacks])
def test_a_peers_attack_gets_the_exact_answer(attack):
    assert list(by_image(own({"mine": attack}), "mine")[0.005]) == list(ROBUST)


def test_two_attacks_that_fool_different_images_count_as_their_union():
    results = own({f"only_{label}": partial(one_class, label=label) for label in (0, 1)})
    each = [int((~ROBUST & (DATA[1].numpy() == label)).sum()) for label in (0, 1)]
    assert min(each) > 0
    assert value(results, "worst_case", "accuracy") == [pytest.approx(ROBUST.mean())]
    assert (
        value(results, "worst_case", "broken")
        == value(results, "worst_case", "broken_alone")
        == each
    )


def test_an_attack_that_leaves_its_radius_doesnt_move_the_worst_case():
    with pytest.warns(UserWarning, match="greedy left its radius"):
        results = own({"greedy": lambda m, x, y, eps: with_torchattacks(m, x, y, 9 * eps)}, "pgd")
    assert set(by_image(results, "greedy", "status")[0.005]) == {"invalid"}
    assert value(results, "worst_case", "accuracy") == [pytest.approx(ROBUST.mean())]


def test_an_attack_cannot_tamper_with_the_judge():
    def vandal(model, images, labels, eps):
        for parameter in model.parameters():
            parameter.data.neg_()
        labels.zero_()
        return images

    assert value(own({"vandal": vandal}), "vandal", "accuracy") == [1]


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        ({"mine": lambda m, x, y, eps: (x, x, y)}, "returned tuple"),
        ({"mine": lambda m, x, y, eps: x[:1]}, r"returned \(1, 3, 8, 8\)"),
        ({"mine": lambda m, x: x}, "'mine' failed. TypeError"),
        ({"pgd": with_foolbox}, "can't name your attack"),
        ({"../up": with_foolbox}, "can't name your attack"),
    ],
)
def test_a_misfit_is_explained(attacks, message):
    with pytest.raises(BrittleError, match=message):
        own(attacks)


def test_a_changed_attack_doesnt_resume_old_records():
    def build(steps):
        return lambda m, x, y, eps: torchattacks.PGD(m, eps, eps / 4, steps)(x, y)

    first = own({"mine": build(3)}, out="run").records
    assert own({"mine": build(3)}, out="run").records.equals(first)
    for other in (build(4), with_torchattacks):
        with pytest.raises(BrittleError, match=r"mine\.code"):
            own({"mine": other}, out="run")


def test_the_callers_random_state_is_kept_and_a_run_repeats():
    def noise(model, images, labels, eps):
        return images + eps * torch.rand_like(images)

    state = torch.get_rng_state()
    first, second = (by_image(own({"noise": noise}), "noise", "distance") for _ in range(2))
    assert np.array_equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


STEPS = 3


def test_the_fingerprint_follows_what_the_attack_refers_to(monkeypatch):
    config, table = SimpleNamespace(steps=3), torch.zeros(5000)

    class Helper:
        rate = 1

    def attack():
        return config.steps, table, Helper, lambda: STEPS

    prints = [code_fingerprint(attack), code_fingerprint(attack)]
    for change in (
        lambda: setattr(config, "steps", 4),
        lambda: table[2500].fill_(1),
        lambda: setattr(Helper, "rate", 2),
        lambda: monkeypatch.setitem(globals(), "STEPS", 4),
    ):
        change()
        prints.append(code_fingerprint(attack))
    assert prints[0] == prints[1]
    assert len(set(prints)) == 5


def margin(logits, labels):
    return logits.gather(1, 1 - labels[:, None])[:, 0] - logits.gather(1, labels[:, None])[:, 0]


class Climb(brittle.FixedEpsilonAttack):
    """Equal steps up the margin's gradient."""

    steps: int = 4

    def start(self, model, batch):
        return brittle.State(batch.clean, torch.zeros_like(batch.label))

    def step(self, model, batch, state):
        direction = self.threat.step_direction(model.gradient(state.pixels, margin).gradient)
        moved = state.pixels + batch.eps.view(-1, 1, 1, 1) / self.steps * direction
        state.pixels, state.step = (
            self.threat.project(moved, batch.clean, batch.eps),
            state.step + 1,
        )
        return state.step >= self.steps


class Newton(brittle.MinimizationAttack):
    def start(self, model, batch):
        return brittle.State(batch.clean, torch.zeros_like(batch.label))

    def step(self, model, batch, state):
        fooled, gap, gradient = model.gradient(state.pixels, margin)
        length = (1e-4 - gap) / self.threat.dual_norm(gradient)
        state.pixels = state.pixels + length.view(-1, 1, 1, 1) * self.threat.step_direction(
            gradient
        )
        return fooled


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.005), ("l2", 0.05)])
def test_a_subclass_gets_the_engine_its_settings_and_the_exact_answer(norm, eps):
    exact = exact_distances(MODEL, *DATA, norm)
    given = {"norm": norm, "eps": eps, "settings": {"climb.steps": 6}}
    results = own({"climb": Climb, "newton": Newton}, **given)
    assert list(by_image(results, "climb")[eps]) == list(exact > eps)
    queries = by_image(results, "climb", "queries")[eps]
    assert list(queries) == list(np.minimum(1 + np.ceil(6 * exact / eps), 6))  # it leaves early
    assert by_image(results, "newton", "distance").iloc[:, 0].to_numpy() == pytest.approx(
        exact, abs=3e-4
    )
    assert "(equal steps up the margin's gradient)" in results.methods


def test_a_subclass_resumes_until_its_code_or_settings_change():
    class Slower(Climb):
        def step(self, model, batch, state):
            return super().step(model, batch, state) & (state.step > 9)

    own({"mine": Climb}, limit=9, out="run")
    resumed, whole = own({"mine": Climb}, out="run").records, own({"mine": Climb}).records
    assert resumed.drop(columns="confidence").equals(whole.drop(columns="confidence"))
    assert list(resumed.confidence) == pytest.approx(list(whole.confidence), abs=1e-6)
    with pytest.raises(BrittleError, match=r"mine\.code.*another name"):
        own({"mine": Slower}, out="run")
    with pytest.raises(BrittleError, match=r"mine\.steps 4, not 5"):
        own({"mine": Climb}, settings={"mine.steps": 5}, out="run")


class Uncounted(Climb):
    def start(self, model, batch):
        return brittle.State(batch.clean, 0)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (Climb(), "not an instance"),
        (brittle.FixedEpsilonAttack, "must define start, step"),
        (Uncounted, r"Uncounted's state\.step must be a tensor"),
    ],
)
def test_a_faulty_subclass_is_explained(attack, message):
    with pytest.raises(BrittleError, match=message):
        own({"mine": attack})


@pytest.mark.parametrize("wrap", [staticmethod, property])
def test_the_fingerprint_sees_into_a_subclasss_wrapped_methods(wrap):
    def build(function):
        return type("Mine", (Climb,), {"size": wrap(function), "__module__": __name__})

    one, again, two = (code_fingerprint(build(f)) for f in (lambda _: 1, lambda _: 1, lambda _: 2))
    assert one == again != two


def test_a_function_from_exec_has_a_fingerprint():
    exec("def attack(model, images, labels, eps): return images", made := {})
    assert value(own({"mine": made["attack"]}), "mine", "accuracy") == [1]
