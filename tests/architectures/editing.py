"""Checks that each memory operation works, or raises and changes nothing."""

from architectures.subject import (
    OTHER,
    SOURCE,
    TAIL,
    TEXT,
    assert_differ,
    assert_same,
    assert_unsupported,
    read,
    read_together,
    tokens,
)


def copy_a_sequence(subject):
    with subject.context() as context:
        read_together(context, {0: TEXT, 2: OTHER})
        context.memory.copy(0, 2)
        read(context, OTHER, 0)  # which must not reach the copy
        subject.assert_holds(context, 2, TEXT)
        subject.assert_holds(context, 0, TEXT + OTHER)


def remove_keep_and_clear(subject):
    with subject.context() as context:
        read_together(context, {0: TEXT, 1: OTHER, 2: SOURCE})
        context.memory.remove(0)
        subject.assert_holds(context, 0, [])
        subject.assert_holds(context, 2, SOURCE)
        context.memory.keep(1)
        for seq, text in enumerate([[], OTHER, []]):
            subject.assert_holds(context, seq, text)
        context.memory.clear()
        for seq in range(3):
            subject.assert_holds(context, seq, [])


def remove_and_copy_parts(subject):
    with subject.context() as context:
        read_together(context, {0: TEXT, 1: OTHER})
        assert context.memory.rewind_limit(0) == 0
        context.memory.copy(0, 1, stop=50)
        context.memory.remove(0, start=20)
        subject.assert_holds(context, 0, TEXT[:20])
        subject.assert_holds(context, 1, TEXT[:50])


def remove_the_middle(subject):
    """Later tokens keep what they saw, so no fresh context equals this until they go too."""
    with subject.context() as context:
        read(context, TEXT)
        context.memory.remove(0, 50, 65)
        assert_differ(read(context, TAIL), subject.fresh(TEXT + TAIL))
        context.memory.remove(0, 65)
        subject.assert_holds(context, 0, TEXT[:50])


def parts_are_refused(subject):
    with subject.context() as context:
        read_together(context, {0: TEXT, 1: OTHER})
        assert context.memory.rewind_limit(0) == len(TEXT)
        assert_unsupported(context.memory.copy, 0, 1, stop=50)
        for start, stop in [(len(TEXT) - 1, None), (50, 65), (0, 10)]:
            assert_unsupported(context.memory.remove, 0, start, stop)
        subject.assert_holds(context, 0, TEXT)
        subject.assert_holds(context, 1, OTHER)


def shift_a_copy(subject):
    """Rotary positions are relative, so moving them all changes no prediction."""
    with subject.context() as context:
        read(context, TEXT)
        context.memory.copy(0, 1)
        assert context.memory.can_shift
        context.memory.shift(1, 25)
        assert context.memory.span(1).stop == len(TEXT) + 25
        context.restore(context.save(1), 2)  # the move must be in what is saved
        for seq in (1, 2):
            assert_same(read(context, TAIL, seq), subject.fresh(TEXT + TAIL))
        subject.assert_holds(context, 0, TEXT)


def divide_undoes_spreading(subject):
    text = TEXT[:8]  # spread out, it still fits the window
    with subject.context() as context:
        read_together(context, {0: text, 1: text})
        for position in reversed(range(len(text))):
            for seq in (0, 1):
                context.memory.shift(seq, 2 * position, position, position + 1)
        assert_differ(read(context, TAIL, 1), subject.fresh(text + TAIL))
        context.memory.divide(0, 3)
        subject.assert_holds(context, 0, text)


def moving_is_refused(subject):
    with subject.context() as context:
        read(context, TEXT)
        assert not context.memory.can_shift
        assert_unsupported(context.memory.shift, 0, 25)
        assert_unsupported(context.memory.divide, 0, 3)
        subject.assert_holds(context, 0, TEXT)


def rewind_an_overwritten_window(subject):
    text = tokens(subject.architecture.window + 600)
    with subject.context([SOURCE], n_ctx=len(text) + 8, n_ubatch=64, swa_full=False) as context:
        read(context, text)
        assert context.memory.span(0).start > 0
        limit = context.memory.rewind_limit(0)
        assert 0 < limit < len(text), limit
        assert_unsupported(context.memory.remove, 0, limit - 1)
        context.memory.remove(0, limit)
        subject.assert_holds(context, 0, text[:limit])
