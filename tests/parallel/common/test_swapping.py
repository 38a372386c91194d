from contextlib import ExitStack
from types import SimpleNamespace

from comfyui_lockstep.parallel.common.swapping import is_our_wrapper, wrapped


def doubling(stock, *args, **kwargs):
    return 2 * stock(*args, **kwargs)


def test_a_wrapper_passes_on_what_it_does_not_know_and_leaves_nothing():
    owner = SimpleNamespace(add=(add := lambda x, *, more=0: x + more))
    with wrapped(owner, "add", doubling):
        assert owner.add(1, more=2) == 6
        assert is_our_wrapper(owner.add)
    assert owner.add is add


def test_a_pack_that_has_wrapped_ours_keeps_its_wrapper_and_ours_does_nothing():
    class Owner:
        def value(self):
            return 1

    with wrapped(Owner, "value", doubling):
        ours = Owner.value
        Owner.value = lambda self: ours(self) + 10
        assert Owner().value() == 12
    assert Owner().value() == 11


def test_two_of_ours_that_end_in_the_order_in_which_they_began_leave_nothing():
    owner = SimpleNamespace(one=(one := lambda: 1))
    with ExitStack() as first:
        first.enter_context(wrapped(owner, "one", doubling))
        with wrapped(owner, "one", doubling):
            first.close()
            assert owner.one() == 2
    assert owner.one is one
