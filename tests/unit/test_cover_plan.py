"""Who copies what, so that no machine's loss takes a byte of the model."""

import random

import pytest

from cluster.checkpoint.copies import Room
from cluster.runtime.control.cover_plan import Disks, plan_cover
from cluster.runtime.transport.stock import Piece, Share, Stock

PIECES, SIZE = [Piece(False, "model.gguf", layer) for layer in range(6)], 100


def stock(name, held=(), room=1000, server="", machine=None):
    shares = {p: Share(SIZE, SIZE * (p.layer in held)) for p in PIECES}
    shares |= {p: Share(SIZE, SIZE, True, server) for p in PIECES if server}
    return Stock(shares, Room(room + 50, 50), machine or name, {name, f"10.0.0.{ord(name)}"})


def planned(**stocks):
    cover = plan_cover(Disks(stocks, stocks), {}, stocks)
    missing = {name: exposure.missing_bytes for name, exposure in cover.exposures.items()}
    return {name: len(pieces) for name, pieces in cover.orders.items() if pieces}, missing


def test_a_folder_that_a_member_shares_is_one_copy():
    orders, missing = planned(a=stock("a", range(6)), b=stock("b", server="10.0.0.97"))
    assert (orders, missing) == ({"b": 6}, {"a": 600, "b": 0})


def test_a_folder_on_a_server_that_is_no_member_needs_no_copy():
    assert planned(**{n: stock(n, server="10.0.0.9") for n in "ab"}) == ({}, {"a": 0, "b": 0})


def test_a_folder_on_a_server_that_may_be_any_member_is_copied_twice():
    assert planned(**{n: stock(n, server="box") for n in "ab"})[0] == {"a": 6, "b": 6}


def test_nodes_on_one_machine_are_one_copy_unless_there_is_no_other_machine():
    twins = {n: stock(n, range(6), machine="box") for n in "ab"}
    assert planned(**twins) == ({}, {"a": 0, "b": 0})
    assert planned(**twins, c=stock("c")) == ({"c": 6}, {"a": 600, "b": 600, "c": 0})


@pytest.mark.parametrize("seed", range(40))
def test_once_the_orders_are_done_only_what_had_no_room_is_on_one_machine(seed):
    chance = random.Random(seed)
    names = "abcd"[: chance.randint(2, 4)]
    held = {name: {n for n in range(6) if chance.random() < 0.3} for name in names}
    room = {name: chance.choice([0, 150, 300, 1000]) for name in names}
    stocks = {name: stock(name, held[name], room[name]) for name in names}
    cover = plan_cover(Disks(stocks, names), {}, names)
    before = [sum(layer in own for own in held.values()) for layer in range(6)]
    for name, pieces in cover.orders.items():
        assert all(before[piece.layer] == 1 for piece in pieces)
        held[name] |= {piece.layer for piece in pieces}
        room[name] -= SIZE * len(pieces)
        assert room[name] >= 0
    for lost in names:
        others = [name for name in names if name != lost]
        gone = [layer for layer in range(6) if all(layer not in held[name] for name in others)]
        assert cover.exposures[lost].unplaced_bytes == SIZE * len(gone)
        assert not any(before[layer] for layer in gone) or all(room[n] < SIZE for n in others)
    assert all(
        sum(layer in own for own in held.values()) <= max(2, before[layer]) for layer in range(6)
    )
