"""A repeated step is a kept command buffer or a graph, in which only what must wait does."""

IMPORTS = "\n        from tests.devices.repeated_steps import *"


def test_a_repeated_step_is_not_recorded_again(on_card):
    code = """
        counts = check_training("vulkan", card.fake_dispatches)
        assert not any(recorded for _, recorded in counts), counts
        counts = check_training("vulkan", card.fake_dispatches, keeps_losses=True)
        assert all(recorded <= launches / 10 for launches, recorded in counts), counts
    """
    on_card(IMPORTS + code)


def test_batches_that_are_queued_twice_evicted_or_lose_their_memory(on_card):
    code = """
        check_steps_in_flight("vulkan", 700)
        assert card.fake_dispatches() < 20 and eb.stats().launches >= 700
        eb.empty_cache()
        check_steps_in_flight("vulkan", 10)
        before = card.fake_dispatches()
        check_steps_in_flight("vulkan", 2200, places=1100)
        assert card.fake_dispatches() - before >= 2200  # more than are kept
    """
    on_card(IMPORTS + code)


def test_only_launches_that_depend_on_each_other_have_a_barrier(on_card):
    on_card("""
        import functools
        eb.configure(strict=True)

        def barriers(program):
            operands = torch.randint(-1, 2, (13, 20, 20)).float().unbind()
            ours = [eb.Tensor(x.clone(), "vulkan") for x in operands]
            eb.synchronize(), eb.reset_stats()
            before = card.fake_barriers()
            eb.synchronize(*(results := program(*ours)))
            count = card.fake_barriers() - before
            assert eb.stats().launches == 12
            torch.testing.assert_close(eb.to_torch(results), program(*operands))
            return count

        def chains(weight, *xs, length):
            results = []  # all are kept, so that none takes another's memory
            for n in range(12):
                results.append((results[-1] if n % length else xs[n]) @ weight)
            return results

        counts = [barriers(functools.partial(chains, length=length)) for length in (1, 2, 4)]
        assert counts == [2, 3, 5], counts  # one is for the parameters
    """)


def test_a_repeated_step_is_a_few_graph_launches(on_simulator):
    code = """
        plain = lambda: driver.fake_launches() - driver.fake_graph_kernels()
        calls = lambda: plain() + driver.fake_graph_launches()
        counts = check_training("cuda", calls)
        assert all(1 <= count <= 3 for _, count in counts), counts
        assert not any(made for _, made in check_training("cuda", driver.fake_graphs))
        counts = check_training("cuda", driver.fake_node_updates)
        assert all(0 < updates < launches / 2 for launches, updates in counts), counts
        counts = check_training("cuda", calls, keeps_losses=True)
        assert all(count <= launches / 10 for launches, count in counts), counts
        check_steps_in_flight("cuda", 50), check_overwriting("cuda")
    """
    on_simulator(IMPORTS + code)


def test_work_that_is_seen_once_makes_no_graph(with_fake_driver):
    with_fake_driver("""
        x = eb.Tensor(torch.ones(20, 20), "cuda")
        for graphs in (0, 1, 1):
            eb.synchronize(x @ x @ x)
            assert driver.fake_graphs() == graphs
        assert (driver.fake_graph_launches(), driver.fake_node_updates()) == (2, 0)
        assert driver.fake_launches() == 6 and driver.fake_current() == 0
    """)


def test_heavy_work_is_never_held_back(on_card):
    code = """
        from eagerbackend._runtime import storage
        for side, submits in ((20, 0), (1000, 1)):
            x = eb.Tensor(torch.ones(side, side), "vulkan")
            eb.synchronize()
            before = card.fake_submits()
            storage.compute(y := x @ x, "read")
            assert card.fake_submits() - before == submits
    """
    on_card(code, NO_WORK=1)
