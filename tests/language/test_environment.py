"""`gd.Environment`, on Gymnasium's vector environments."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.helpers import KEY, trace_loss

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces


class Corridor(gym.Env):
    """An action adds to the position, and is the reward. An episode ends at 3 or beyond, or is cut after 4 steps."""

    observation_space = spaces.Dict(position=spaces.Box(-99, 99, (1,), np.float64), episode=spaces.Discrete(99))
    action_space = spaces.Discrete(3)
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 0
        self.position = self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.time = self.position + action, self.time + 1
        return self.observe(), action, self.position >= 3, self.time == 4, {}

    def observe(self):
        return {"position": np.array([self.position], float), "episode": self.episode}


class Echo(gym.Env):
    """It shows the action that it was given."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.action_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return action, 0.0, False, False, {}


def make_corridors(mode="SameStep"):
    return gym.vector.SyncVectorEnv([Corridor] * 3, autoreset_mode=mode)


def make_echo(space):
    return gd.Environment(gym.vector.SyncVectorEnv([lambda: Echo(space)]))


def walk(env):
    with gd.plate("envs", env.size) as row:
        return env.observation(), gd.scan(lambda *_: (None, env.step(row)), None, length=5)[1]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_every_mode_of_reset_gives_the_same_transitions(mode):
    vector_env = make_corridors(mode)
    make_corridors("SameStep" if mode != "SameStep" else "Disabled")  # which overwrites the metadata of the first
    env, run = gd.Environment(vector_env), gd.run(walk)
    start, after = run(env, key=KEY)
    assert start["position"].tolist() == [[0]] * 3
    assert after.final["position"][..., 0].tolist() == [[0, 0, 0, 0, 0], [1, 2, 3, 1, 2], [2, 4, 2, 4, 2]]
    assert after.observation["position"][..., 0].tolist() == [[0, 0, 0, 0, 0], [1, 2, 0, 1, 2], [2, 0, 2, 0, 2]]
    assert after.final["episode"].tolist() == [[0, 0, 0, 0, 1], [0, 0, 0, 1, 1], [0, 0, 1, 1, 2]]
    assert after.observation["episode"].tolist() == [[0, 0, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 2, 2]]
    assert after.reward.tolist() == [[0] * 5, [1] * 5, [2] * 5]
    assert np.argwhere(after.terminated).tolist() == [[1, 2], [2, 1], [2, 3]]
    assert np.argwhere(after.truncated).tolist() == [[0, 3]]
    assert env.drain() == {"episode/return": 11 / 4, "episode/length": 11 / 4, "episode/count": 4}
    assert env.drain() == {}

    start, _ = run(env, key=KEY)  # the episodes go on, and so do their returns
    assert start["position"].tolist() == [[0], [2], [2]]
    assert env.drain() == {"episode/return": 18 / 6, "episode/length": 16 / 6, "episode/count": 6}


def test_a_trainer_logs_episodes_and_a_resumed_run_resets_it_and_says_so(tmp_path):
    env = gd.Environment(make_corridors())

    def program(logit):
        with gd.plate("envs", env.size) as row:
            gd.cost("c", env.step(row).reward * gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=1)))

    def fit(steps):
        trainer = gd.Trainer(program, jnp.zeros(()), optax.sgd(0.1), reuse=gd.Reuse(2), directory=tmp_path)
        return trainer.fit(steps=steps, progress=False)

    assert fit(3)["episode/return"].tolist() == [4, 3]  # each of the 3 steps moved the environment once
    with pytest.warns(UserWarning, match="resumes at step 3.*has been reset"):
        history = fit(5)
    assert history["episode/return"].tolist() == [4, 3, 4]
    assert history["episode/length"].tolist() == [2, 3, 2]


def test_actions_are_cast_and_clipped_to_their_spaces():
    parts = spaces.Box(-1, 2, (3,)), spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.MultiBinary(2)
    env = make_echo(spaces.Dict(flag=spaces.Discrete(2), rest=spaces.Tuple(parts)))
    shown = env.step({"flag": 1.0, "rest": [np.array([-5, 0.5, np.inf]), np.array([6, 2]), np.array([True, False])]})
    assert jax.tree.map(lambda x: x.tolist(), shown.final) == {"flag": 1, "rest": ([-1, 0.5, 2], [6, 2], [1, 0])}


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(2), 2, "action 2 in row 0, which is not in Discrete"),
        (spaces.Discrete(2, start=1), 0, "not in Discrete"),
        (spaces.Discrete(2), 0.5, "not in Discrete"),
        (spaces.Box(-1, 1, (1,)), np.array([np.nan]), "not in Box"),
        (spaces.Box(-1, 1, (1,)), 0.0, r"takes the shape \(1,\)"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"keys \['a'\]"),
        (spaces.Tuple([spaces.Discrete(2)]), (0, 0), "tuple of 1"),
    ],
)
def test_an_action_outside_the_space_is_an_error(space, action, message):
    with pytest.raises(gd.ArgumentError, match=message):
        make_echo(space).step(action)


def make_undeclared():
    env = gym.make_vec("CartPole-v1", 2)
    env.metadata = {}
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("CartPole-v1"), "takes a Gymnasium vector environment"),
        (lambda: gym.make_vec("CartPole-v1", 2), 'NEXT_STEP.*vectorization_mode="sync"'),
        (make_undeclared, "does not say how it resets"),
        (lambda: gym.vector.SyncVectorEnv([lambda: Echo(spaces.Text(3))]), "observation space holds a Text"),
    ],
)
def test_an_environment_that_cannot_be_followed_is_rejected(make, message):
    with pytest.raises(gd.ArgumentError, match=message):
        gd.Environment(make())


def test_a_program_must_give_it_its_rows_and_cannot_reset_it():
    env = gd.Environment(make_corridors())
    with pytest.raises(gd.PlateError, match="has 3 rows, and is called for 1"):
        trace_loss(lambda: gd.cost("c", env.step(0).reward))
    with pytest.raises(gd.ArgumentError, match="Call it before the program"):
        trace_loss(lambda: env.reset())


def test_the_seed_decides_the_episodes():
    def start(seed):
        return gd.Environment(gym.make_vec("CartPole-v1", 1), seed).observation().tolist()

    assert start(1) == start(1) == gym.make_vec("CartPole-v1", 1).reset(seed=1)[0][0].tolist() != start(2)


@pytest.mark.slow
def test_importing_gradice_does_not_import_gymnasium():
    subprocess.run([sys.executable, "-c", "import sys, gradice; assert 'gymnasium' not in sys.modules"], check=True)


def collect_transitions(env, length):
    def program():
        with gd.plate("envs", env.size) as row:
            return gd.scan(lambda *_: (None, env.step(row % 2)), None, length=length)[1]

    return gd.run(program)(key=KEY)


def make_cart_poles(count, **options):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync", **options)


def normalize(env):
    return gym.wrappers.vector.NormalizeObservation(gym.wrappers.vector.NormalizeReward(env))


def test_vector_normalization_matches_gymnasium_for_one_row():
    plain, expected, has_ended = normalize(make_cart_poles(1)), [], False
    plain.reset(seed=0)
    while len(expected) < 30:
        observation, reward, terminated, truncated, _ = plain.step(np.zeros(1, int))
        expected += [] if has_ended else [[*observation[0], reward[0]]]  # Gymnasium spends a step on each reset
        has_ended = terminated[0] or truncated[0]
    after = collect_transitions(gd.Environment(normalize(make_cart_poles(1))), 30)
    assert after.terminated.sum() >= 2
    np.testing.assert_allclose(np.column_stack([after.final[0], after.reward[0]]), expected, rtol=1e-5)


def test_resetting_one_row_keeps_the_statistics_of_the_others():
    recorder = gym.wrappers.vector.RecordEpisodeStatistics(make_corridors("NextStep"))
    normalizer = gym.wrappers.vector.NormalizeReward(recorder, gamma=0.5)
    gd.run(walk)(gd.Environment(normalizer), key=KEY)
    assert (list(recorder.return_queue), list(recorder.length_queue)) == ([4, 3, 0, 4], [2, 3, 4, 2])
    assert normalizer.accumulated_reward.tolist() == [0, 1.75, 3]  # it restarts at the reward that ends an episode
    assert normalizer.return_rms.count == pytest.approx(15, abs=1e-3)


def test_normalized_observations_count_once_each():
    normalizer = gym.wrappers.vector.NormalizeObservation(make_cart_poles(4))
    after = collect_transitions(gd.Environment(normalizer), 30)
    assert len(set(map(tuple, after.terminated.tolist()))) > 1
    assert normalizer.obs_rms.count == pytest.approx(4 + 4 * 30 + int(after.terminated.sum()), abs=1e-3)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_the_logged_return_is_the_recorded_one_below_a_scaled_reward(mode):
    base = gym.vector.SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(Corridor())] * 3, autoreset_mode=mode)
    env = gd.Environment(gym.wrappers.vector.NormalizeReward(base))
    gd.run(walk)(env, key=KEY)
    assert env.drain() == {"episode/return": 11 / 4, "episode/length": 11 / 4, "episode/count": 4}


def test_an_observation_keeps_its_values_if_a_wrapper_leaves_the_space_as_it_was():
    base = gym.vector.SyncVectorEnv([lambda: Echo(spaces.Box(0, 255, (3,), np.uint8))], autoreset_mode="NextStep")
    env = gd.Environment(gym.wrappers.vector.TransformObservation(base, lambda x: x / 255))
    np.testing.assert_allclose(env.step(np.array([89, 173, 224])).final, [0.35, 0.68, 0.88], atol=0.005)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_program_reads_the_action_mask_of_the_current_observation(mode):
    name = next(name for name in gym.registry if name.startswith("Taxi-"))
    taxis = gym.make_vec(
        name, 2, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=3
    )
    env = gd.Environment(taxis)

    def step(observation, _):
        mask = env.info("action_mask")
        after = env.step(gd.sample("action", gd.Categorical(logits=jnp.where(mask, 0.0, -jnp.inf))))
        return after.observation, ((observation, mask), (after.final, env.info("action_mask", final=True)))

    def program():
        with gd.plate("envs", env.size):
            return gd.scan(step, env.observation(), length=8)[1], env.info("is_success", False)

    pairs, is_success = gd.run(program)(key=KEY)
    for observations, masks in pairs:
        expected = [taxis.envs[0].unwrapped.action_mask(int(x)) for x in observations.ravel()]
        np.testing.assert_array_equal(masks.reshape(-1, 6), expected)
    assert is_success.tolist() == [False, False]
    with pytest.raises(gd.ArgumentError, match=r"no entry 'is_success'.*default"):
        env.info("is_success")


def test_a_recurrent_state_is_stored_for_each_row_or_the_write_is_rejected():
    memory = gd.StateVar(jnp.zeros(3))

    def gather_rows():
        with gd.plate("envs", memory.value) as state:
            state += gd.sample("z", gd.Normal(1.0, 1e-9))
        memory.assign(gd.gather(state, "envs") * jnp.arange(3))

    def write_row(row):
        memory.assign(memory.value.at[row].set(1.0))
        return row, None

    def write_rows(in_scan):
        with gd.plate("envs", 3) as row:
            gd.scan(lambda row, _: write_row(row), row, length=2) if in_scan else write_row(row)

    def write_one_entry():
        with gd.plate("envs", 3) as row:
            memory.assign(memory.value.at[0].set(1.0 * row))

    for in_scan in (False, True):
        with pytest.raises(gd.StateError, match=r"writes its own entry.*gd\.gather"):
            gd.run(write_rows)(in_scan, key=KEY)
    gd.run(gather_rows)(key=KEY)
    assert memory.value.tolist() == [0, 1, 2]
    gd.run(write_one_entry)(key=KEY)
    assert memory.value.tolist() == [1, 1, 2]
