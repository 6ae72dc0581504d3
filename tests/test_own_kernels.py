"""Subclasses, networks of other libraries, categories, gradients, and objectives of one's own."""

import dataclasses
import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from reference import assert_close, make, rbf

import ovkjax as ovk
from ovkjax._tuning.ladder import climb

pytestmark = pytest.mark.slow

ONE = ovk.OutputKernel.identity(1)


class Bell(ovk.ScalarKernel):
    width: float = ovk.parameter(default=1.0)
    power: int = dataclasses.field(default=2, metadata={"static": True})

    def pair(self, x, z):
        return jnp.exp(-0.5 * jnp.sum(((x - z) / self.width) ** self.power))


def test_a_subclass_is_tuned_as_the_kernel_that_it_imitates():
    data = make("complete", n=40, m=1).data()
    own, known = (ovk.tune(ovk.Separable(k, ONE), data, 1e-2) for k in (Bell(), ovk.RBF()))
    assert_close(own.kernel.input.width, known.kernel.input.lengthscale, 1e-2)
    with pytest.raises(ValueError, match=r"class of your own.*ovk\.Custom"):
        ovk.save(io.BytesIO(), own.model)
    with pytest.raises(ValueError, match="width must be positive"):
        Bell(-1.0)


class Power(ovk.ScalarKernel):
    """No kernel beyond a power of 2. Its rates are no lengths, and not one for each input."""

    lengthscale: jax.Array = ovk.parameter(default=np.ones(3))
    power: float = ovk.parameter(default=2.0)

    def pair(self, x, z):
        return jnp.exp(
            -((self.lengthscale * jnp.sum((x - z) ** 2) + 1e-12) ** (self.power / 2))
        ).mean()


def wave(unit):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 5, (60, 2))
    truth = np.sin(2 * X[:, 0]) + np.cos(X[:, 1])
    return ovk.dataset(unit * X, truth + 0.05 * rng.normal(size=60)), truth


@pytest.mark.parametrize("own", [Bell(), Power()], ids=["length", "rates"])
def test_a_subclass_needs_no_start_in_any_unit(own):
    fixed = "power" if isinstance(own, Power) else ()
    for unit in (1e-3, 1e4):
        data, truth = wave(unit)
        tuned = ovk.tune(ovk.Separable(own, ONE), data, fixed=fixed)
        assert tuned.converged
        assert np.std(tuned.model.predict(data.X) - truth) < 0.05


def test_the_coarse_search_takes_no_value_at_which_a_subclass_is_no_kernel():
    data, kernel = wave(1.0)[0], ovk.Separable(Power(power=1.0), ONE)
    found = jax.jit(climb, static_argnums=3)(
        kernel, data, data.Y, ("input.power",), jax.random.key(0)
    )
    assert np.exp(found.best["input.power"]) <= 2


def test_a_function_that_explains_nothing_has_not_converged():
    own = ovk.Custom(lambda s, x, z: jnp.exp(-jnp.sum((s * (x - z)) ** 2)), jnp.array(1.0))
    with pytest.warns(ovk.ConvergenceWarning, match="better than noise"):
        assert not ovk.tune(ovk.Separable(own, ONE), wave(1e4)[0]).converged


def test_a_norm_without_a_gradient_is_named():
    own = ovk.Custom(lambda s, x, z: jnp.exp(-jnp.linalg.norm(s * (x - z))), jnp.array(1.0))
    with pytest.warns(ovk.ConvergenceWarning, match="no gradient at x = z"):
        assert not ovk.tune(ovk.Separable(own, ONE), wave(1.0)[0]).converged


def test_a_field_that_would_stay_untuned_is_named():
    class Forgetful(Bell):
        shift: float = 0.5

    kernel = ovk.Separable(2 * Forgetful(), ONE)
    with pytest.warns(UserWarning, match=r"input\.base\.shift.*ovk\.parameter"):
        ovk.unconstrain(kernel)
    assert len(ovk.unconstrain(kernel, fixed="shift")[0]) == 2


def test_a_subclass_that_is_no_kernel_is_refused():
    class Distance(ovk.ScalarKernel):
        def pair(self, x, z):
            return jnp.sum((x - z) ** 2)

    with pytest.raises(ValueError, match="semidefinite"):
        ovk.fit(ovk.Separable(Distance(), ONE), make("complete", m=1).data(), 0.1)


def network(library):
    """The kernel, and its features of a batch of (3, 4) inputs."""
    key = jax.random.key(0)
    if library == "linen":
        net = linen.Sequential([lambda X: X.reshape(len(X), -1), linen.Dense(2)])
        variables = net.init(key, np.zeros((1, 3, 4)))
        return ovk.Features(ovk.RBF(2.0), net, variables), lambda X: net.apply(variables, X)
    if library == "nnx":
        net = nnx.LinearGeneral((3, 4), 2, axis=(-2, -1), rngs=nnx.Rngs(0))
        return ovk.Features(ovk.RBF(2.0), net), net
    layers = [eqx.nn.Lambda(jnp.ravel), eqx.nn.MLP(12, 2, 5, 1, jnp.tanh, key=key)]
    net = eqx.nn.inference_mode(eqx.nn.Sequential([*layers, eqx.nn.Dropout()]))
    net = eqx.tree_at(lambda net: net.layers[2], net, eqx.nn.Identity())
    if library == "equinox":
        return ovk.Features(ovk.RBF(2.0), net), jax.vmap(net)
    return ovk.Features(ovk.RBF(2.0), lambda net, X: jax.vmap(net)(X), net), jax.vmap(net)


@pytest.mark.parametrize("library", ["equinox", "equinox-params", "linen", "nnx"])
def test_a_network_on_images(library):
    (k, features), rng = network(library), np.random.default_rng(0)
    images, new = rng.normal(size=(24, 3, 4)), rng.normal(size=(5, 3, 4))
    case = make("complete", m=1, weighted=False).but(B=np.eye(1), lengthscale=2.0)
    case = case.but(X=np.asarray(features(images)), new=np.asarray(features(new)))
    kernel, data = ovk.Separable(k, ONE), ovk.dataset(images, case.Y)
    model = ovk.fit(kernel, data, case.lam)
    assert_close(model.predict(new), case.predict())
    ovk.save(file := io.BytesIO(), model)
    file.seek(0)
    assert_close(ovk.load(file, template=kernel).predict(new), case.predict())
    params, rebuild = ovk.unconstrain(kernel)
    slopes = jax.jit(jax.grad(lambda p: ovk.objectives.evidence(rebuild(p), data, 0.1)))(params)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(slopes["input.params"])) > 1e-4


def test_inputs_and_features_of_the_wrong_shape():
    data = ovk.dataset(np.ones((6, 3, 4)), np.arange(6.0))
    with pytest.raises(ValueError, match=r"each input has shape \(3, 4\). Flatten"):
        ovk.fit(ovk.Separable(ovk.RBF(), ONE), data, 0.1)
    unflattened = ovk.Features(ovk.RBF(), lambda _, X: X, None)
    with pytest.raises(
        ValueError, match=r"shape \(6, 3, 4\) to features of shape \(6, p\)|features of shape"
    ):
        ovk.fit(ovk.Separable(unflattened, ONE), data, 0.1)


def test_categories():
    X, scales = np.random.default_rng(0).integers(0, 3, (20, 2)), np.array([0.5, 4.0])
    hot = np.hstack([np.eye(3)[X[:, j]] / scales[j] ** 0.5 for j in range(2)])
    assert_close(ovk.Categorical(scales)(X), rbf(hot, hot, 1.0), 1e-12)


def _matern(x, z):
    r = jnp.sqrt(5 * jnp.sum((x - z) ** 2))
    return (1 + r + r * r / 3) * jnp.exp(-r)


def _bell(x, z):
    return jnp.exp(-0.5 * jnp.sum((x - z) ** 2))


SMOOTH = {
    "sum": (2 * ovk.Matern(nu=2.5) + ovk.Linear(), lambda x, z: 2 * _matern(x, z) + x @ z),
    "product": (Bell() * ovk.Columns(ovk.RBF(), [1]), lambda x, z: _bell(x, z) * _bell(x[1], z[1])),
    "features": (
        ovk.Features(ovk.Matern(nu=2.5), lambda _, X: jnp.sin(X + X[:, ::-1] ** 2), None),
        lambda x, z: _matern(jnp.sin(x + x[::-1] ** 2), jnp.sin(z + z[::-1] ** 2)),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_function_with_its_gradient(name):
    (k, plain), case = SMOOTH[name], make("masked", n=8)

    @jax.jit
    def block(x, z):
        z += 1e-9  # the plain distance has no derivative at zero
        top = jnp.r_[plain(x, z), jax.grad(plain, 1)(x, z)]
        rest = jnp.c_[jax.grad(plain)(x, z), jax.jacfwd(jax.grad(plain), 1)(x, z)]
        return jnp.vstack([top, rest])

    def gram(A):
        return np.block([[np.asarray(block(x, z)) for z in case.X] for x in A])

    W = (case.w[:, None] * case.mask).ravel()
    c = np.linalg.solve(
        W[:, None] * gram(case.X) + case.w.sum() * 0.1 * np.eye(24), W * case.Y.ravel()
    )
    model = ovk.fit(ovk.WithGradient(k), case.data(), 0.1)
    assert_close(model.predict(case.new).ravel(), gram(case.new) @ c, 1e-5)
    slopes = jax.grad(lambda X: model.predict(X)[:, 0].sum())(case.new)
    assert_close(slopes, model.predict(case.new)[:, 1:])


def test_forces_are_worth_more_than_twice_the_energies():
    def surface(x):
        return jnp.sin(x[0]) * jnp.cos(x[1]) + 0.3 * jnp.sin(x[2] + x[0])

    X, new = np.split(np.random.default_rng(0).uniform(-2, 2, (540, 3)), [40])
    energy, slope = jax.vmap(jax.value_and_grad(surface))(X)
    both = ovk.dataset(X[:20], np.c_[energy, slope][:20])
    with_forces = ovk.fit(ovk.WithGradient(ovk.RBF(1.5)), both, 1e-8).predict(new)[:, 0]
    truth, data = jax.vmap(surface)(new), ovk.dataset(X, energy)
    alone = [
        ovk.fit(ovk.Separable(ovk.RBF(s), ONE), data, 1e-8).predict(new) for s in (1, 1.5, 2, 3)
    ]
    assert np.std(with_forces - truth) < min(np.std(values - truth) for values in alone)


@pytest.mark.parametrize("rough", [ovk.Matern(nu=0.5), ovk.RBF() * ovk.Categorical()])
def test_a_rough_kernel_has_no_gradient(rough):
    with pytest.raises(ValueError, match=r"differentiable|no derivative"):
        ovk.WithGradient(rough)


def test_an_objective_with_a_prior():
    case = make("complete", m=1)

    def objective(kernel, data, lam):
        prior = (jnp.log(kernel.input.lengthscale) - jnp.log(0.5)) ** 2
        return ovk.objectives.evidence(kernel, data, lam) + 3 * prior - 10

    def at(scale):
        return ovk.Separable(ovk.RBF(scale), ONE)

    tuned = ovk.tune(at(1.0), case.data(), 0.01, objective=objective, fixed="lam")
    grid = np.linspace(0.3, 1.5, 241)
    values = jax.vmap(lambda scale: objective(at(scale), case.data(), 0.01))(grid)
    assert tuned.converged
    assert abs(tuned.kernel.input.lengthscale - grid[values.argmin()]) < 0.006
    assert values.min() - 1e-3 < tuned.objective <= values.min() + 1e-5
    with pytest.raises(ValueError, match="must return a scalar"):
        ovk.tune(at(1.0), case.data(), objective=lambda kernel, data, lam: data.Y)


def test_vmap_sweeps_the_schatten_exponent():
    case, qs = make("complete"), [1.0, 1.4, 2.0]

    def learn(q):
        penalty = ovk.penalties.Schatten(q)
        learned = ovk.learn_output_kernel(case.kernel(), case.data(), 0.05, penalty=penalty)
        return learned.objective, learned.converged, penalty(ovk.OutputKernel(case.B))

    objectives, converged, values = jax.jit(jax.vmap(learn))(np.array(qs))
    expected = np.array([learn(q) for q in qs])
    assert converged.all()
    assert_close((objectives, values), (expected[:, 0], expected[:, 2]), 1e-4)
