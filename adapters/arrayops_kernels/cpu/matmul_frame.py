"""The loops around a product's register tiles. They are the same code for every kind of weight.

Rows that meet the same matrix are gathered, prepared, and multiplied in tasks of a block of rows by a
block of strips. Within a task, a slab of columns stays in cache while the strips pass over it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from arrayops.extend import CHUNK, TILE_ROWS, Activation
from arrayops_kernels.cpu.activations import Geometry
from arrayops_kernels.cpu.axes import locate
from arrayops_kernels.cpu.elements import Run
from arrayops_kernels.cpu.grid import Grid, items
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.maths import VectorMaths
from arrayops_kernels.cpu.pool import parallel
from arrayops_kernels.cpu.program import word
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    U32,
    Value,
    Variable,
    Word,
    call,
    ceil_div,
    load,
    loop,
    minimum,
    prefetch,
    read,
    select,
    store,
    when,
    write,
)
from arrayops_kernels.cpu.weights import Strip

_NAN, _ONE = 0x7FC00000, 0x3F800000


class Plan(NamedTuple):
    """Rows are numbered in C order over (matrices, routes, rows): see `matmul.py`."""

    team: Word
    axes: Word
    routes: Word
    rows: Word
    stack: Word
    # Compiled functions. Those that a problem does not need are 0.
    prepare_task: Word
    multiply_task: Word
    gather_task: Word
    read_index: Word
    read_scale: Word
    turn: Word
    prepare: Word
    decode: Word
    tiles: Word  # A table, by number of rows.
    finish: Word
    # The operands.
    weight_buffers: Word
    n: Word
    k: Word
    spans: Word
    span_chunks: Word
    x_stride: Word
    out_stride: Word
    bias_stride: Word
    codes_strides: Word  # A table: to the next matrix of the stack, tile of channels, span, and stored tile.
    scales_strides: Word
    # The blocking.
    record: Word
    height: Word
    width: Word
    slab_spans: Word
    parts: Word
    ahead_spans: Word
    block_rows: Word
    block_strips: Word
    prepare_rows: Word
    turned_pitch: Word
    pass_rows: Word
    # Offsets into the scratch, and of the panel into a workspace, which is also the size of the totals.
    order: Word
    ends: Word
    headers: Word
    prepared: Word
    partials: Word
    panel: Word


class _Buffers(NamedTuple):
    x: Word
    codes: Word
    scales: Word
    scale: Word
    bias: Word
    index_: Word
    out: Word


class _Offsets(NamedTuple):
    x: Word
    out: Word
    bias: Word
    index_: Word
    codes: Word
    scales: Word


class _Job(NamedTuple):
    """`rows` of the rows that meet one matrix, from its row `first` on."""

    plan: Word
    buffers: Word
    scratch: Word
    codes: Word
    scales: Word
    scale: Word
    matrix: Word
    routes: Word
    first: Word
    rows: Word


class Header(NamedTuple):
    """What is needed to finish a prepared row."""

    factor: Word
    out: Word
    bias: Word


def _buffers(plan: Plan, address: Word) -> _Buffers:
    """A weight in one buffer has its codes stand in for its scales."""
    last = plan.weight_buffers
    return _Buffers(*(word(address, i) for i in (0, 1, last, last + 1, last + 2, last + 3, last + 4)))


def matrix_task(grid_job: Value, task: Value, scratch: Value) -> None:
    """An item is a matrix of the weight's batch, with its whole stack."""
    grid = Grid(grid_job, Plan)
    plan, plan_address, buffers_address = grid.plan, grid.launch.plan, grid.buffers
    buffers, scale = _buffers(plan, buffers_address), Variable(_ONE)
    with when(plan.read_scale != 0):
        scale.value = call(plan.read_scale, buffers.scale)
    for matrix in items(grid, task):
        _sort_routes(plan, buffers, matrix, scratch)
        offsets, start = _locate(plan, matrix, I64(0), I64(0)), Variable(0)
        for choice in loop(0, plan.stack + 1):
            end, valid = word(scratch + plan.ends, choice), choice < plan.stack
            rows, chosen = (end - start.value) * plan.rows, select(valid, choice, 0)
            for first in loop(0, rows, plan.pass_rows):
                job = _Job(
                    plan_address,
                    buffers_address,
                    scratch,
                    codes=buffers.codes + offsets.codes + chosen * word(plan.codes_strides, 0),
                    scales=buffers.scales + offsets.scales + chosen * word(plan.scales_strides, 0),
                    scale=select(valid, scale.value, _NAN),
                    matrix=matrix,
                    routes=scratch + plan.order + 8 * start.value,
                    first=first,
                    rows=minimum(rows - first, plan.pass_rows),
                )
                address, tasks = write(job), ceil_div(job.rows, plan.block_rows) * _column_blocks(plan)
                parallel(
                    plan.team, plan.prepare_task, address, ceil_div(job.rows, plan.prepare_rows), scratch
                )
                parallel(plan.team, plan.multiply_task, address, tasks * plan.parts, scratch)
                with when(plan.parts > 1):
                    parallel(plan.team, plan.gather_task, address, tasks, scratch)
                with when(~valid):
                    grid.fail()
            start.value = end


def _locate(plan: Plan, matrix: Value, route: Value, row: Value) -> _Offsets:
    return _Offsets(
        *locate(plan.axes, (matrix * plan.routes + route) * plan.rows + row, len(_Offsets._fields))
    )


def _sort_routes(plan: Plan, buffers: _Buffers, matrix: Value, scratch: Value) -> None:
    """A counting sort by index, which leaves where each choice's routes end. Those out of range come last."""
    ends, order = scratch + plan.ends, scratch + plan.order
    for choice in loop(0, plan.stack + 1):
        store(I64(0), ends, 8 * choice)
    for placing in loop(0, 2):
        for route in loop(0, plan.routes):
            chosen = Variable(0)
            with when(plan.read_index != 0):
                address = buffers.index_ + _locate(plan, matrix, route, I64(0)).index_
                chosen.value = call(plan.read_index, address, plan.stack)
            place = word(ends, chosen.value)
            store(place + 1, ends, 8 * chosen.value)
            store(route, order, 8 * place)
        with when(placing == 0):
            before = Variable(0)
            for choice in loop(0, plan.stack + 1):
                count = word(ends, choice)
                store(before.value, ends, 8 * choice)
                before.value = before.value + count


def _column_blocks(plan: Plan) -> Value:
    return I64(ceil_div(plan.n, plan.width * plan.block_strips))


def _geometry(plan: Plan, job: _Job) -> Geometry:
    """Prepared activations are `[slab][tile of rows][chunk][row]`."""
    slab_chunks, pitch = plan.slab_spans * plan.span_chunks, plan.height * plan.record
    slab_size = ceil_div(job.rows, plan.height) * slab_chunks * pitch
    return Geometry(plan.k, plan.x_stride, plan.spans * plan.span_chunks, slab_chunks, slab_size, pitch)


def _header(plan: Plan, job: _Job, row: Value) -> Value:
    return I64(job.scratch + plan.headers + row * (8 * len(Header._fields)))


def prepare_task(job_address: Value, task: Value, workspace: Value) -> None:
    """The workspace holds the task's rows, if they have to be turned."""
    job = read(_Job, job_address)
    plan = read(Plan, job.plan)
    buffers, geometry = _buffers(plan, job.buffers), _geometry(plan, job)
    geometry_address, first = write(geometry), task * plan.prepare_rows
    stop = minimum(first + plan.prepare_rows, job.rows)
    for row in loop(first, stop):
        i = job.first + row
        offsets = _locate(plan, job.matrix, word(job.routes, i // plan.rows), i % plan.rows)
        place = row // plan.height * geometry.slab_chunks * geometry.pitch + row % plan.height * plan.record
        source = buffers.x + offsets.x
        with when((plan.turn != 0) & (row == first)):
            call(plan.turn, geometry_address, source, stop - first, workspace, plan.turned_pitch)
        source = select(plan.turn != 0, workspace + (row - first) * plan.turned_pitch, source)
        factor = call(plan.prepare, geometry_address, source, job.scratch + plan.prepared + place)
        write(Header(factor, buffers.out + offsets.out, buffers.bias + offsets.bias), _header(plan, job, row))


class _Share(NamedTuple):
    """A task's block of the result, and where it keeps the totals, as `[strip][row][channel]`."""

    top: Value
    left: Value
    rows: Value
    columns: Value
    totals: Value

    def places(self, plan: Plan) -> Iterator[Value]:
        """A loop over the vectors of totals."""
        return loop(0, 4 * ceil_div(self.columns, plan.width) * plan.width * self.rows, 4 * target().lanes)


def _share(plan: Plan, job: _Job, task: Value, workspace: Value) -> _Share:
    block, abreast = task // plan.parts, _column_blocks(plan)
    top, left = block // abreast * plan.block_rows, block % abreast * plan.block_strips * plan.width
    rows = minimum(job.rows - top, plan.block_rows)
    columns = minimum(plan.n - left, plan.block_strips * plan.width)
    totals = select(plan.parts > 1, job.scratch + plan.partials + task * plan.panel, workspace)
    return _Share(top, left, rows, columns, totals)


def multiply_task(job_address: Value, task: Value, workspace: Value) -> None:
    """The workspace holds the totals and then the panel."""
    job = read(_Job, job_address)
    plan = read(Plan, job.plan)
    geometry, share = _geometry(plan, job), _share(plan, job, task, workspace)
    _fetch_start(plan, job, share.left)
    for place in share.places(plan):
        store((F32 * target().lanes)(0), share.totals, place)
    slabs, part = ceil_div(plan.spans, plan.slab_spans), task % plan.parts
    for slab in loop(slabs * part // plan.parts, slabs * (part + 1) // plan.parts):
        for column in loop(0, share.columns, plan.width):
            last = column + plan.width >= share.columns
            strip = _strip(
                plan, job, share.left + column, slab * plan.slab_spans, last, share.left, workspace
            )
            strip_address = write(strip)
            with when(plan.decode != 0):
                call(plan.decode, strip_address)
            for row in loop(0, share.rows, plan.height):
                tile = word(plan.tiles, minimum(share.rows - row, plan.height))
                x = slab * geometry.slab_size + (share.top + row) * geometry.slab_chunks * plan.record
                totals = share.totals + 4 * (column * share.rows + row * plan.width)
                turn, bottom = row // plan.height, minimum(row + plan.height, share.rows)
                with when(slab == slabs - 1):
                    _fetch_results(plan, job, share.top + row, share.top + bottom, share.left + column)
                call(tile, strip_address, job.scratch + plan.prepared + x, geometry.pitch, totals, turn)
    with when(plan.parts == 1):
        _finish_share(plan, job, share)


def gather_task(job_address: Value, block: Value, workspace: Value) -> None:
    """Adds up the parts of a block, and finishes it."""
    job = read(_Job, job_address)
    plan, vector = read(Plan, job.plan), F32 * target().lanes
    share = _share(plan, job, block * plan.parts, workspace)
    for part in loop(1, plan.parts):
        for place in share.places(plan):
            other = load(vector, share.totals + part * plan.panel, place)
            store(load(vector, share.totals, place) + other, share.totals, place)
    _finish_share(plan, job, share)


def _finish_share(plan: Plan, job: _Job, share: _Share) -> None:
    for row in loop(0, share.rows):
        totals = share.totals + 4 * row * plan.width
        block = write(_Block(totals, 4 * share.rows * plan.width, share.left, share.columns))
        call(plan.finish, job.plan, _header(plan, job, share.top + row), block, job.scale)


def _fetch_results(plan: Plan, job: _Job, top: Value, bottom: Value, column: Value) -> None:
    """Claim the lines that a tile's results will go to, which another core may hold, while it runs."""
    size = minimum(plan.n - column, plan.width) * plan.out_stride
    with when(plan.out_stride <= 8):
        for row in loop(top, bottom):
            out = read(Header, _header(plan, job, row)).out + column * plan.out_stride
            for line in loop(0, size, CACHE_LINE):
                prefetch(out, line, writing=True)


def _fetch_start(plan: Plan, job: _Job, column: Word) -> None:
    """What a streaming tile would have asked for before it reached `column`."""
    for base, table in ((job.scales, plan.scales_strides), (job.codes, plan.codes_strides)):
        for line in loop(0, plan.ahead_spans * word(table, 2), CACHE_LINE):
            for tile in loop(column // TILE_ROWS, (column + plan.width) // TILE_ROWS):
                prefetch(base + tile * word(table, 1), line)


def _strip(
    plan: Plan, job: _Job, column: Value, span: Value, last: Value, left: Value, workspace: Value
) -> Strip:
    """A slab that is a whole row is followed by the bytes after it; any other by the next strip's."""
    tile, addresses, strides, aheads = column // TILE_ROWS, [], [], []
    tiles_on = select(last, left // TILE_ROWS - tile, plan.width // TILE_ROWS)
    for base, table in ((job.codes, plan.codes_strides), (job.scales, plan.scales_strides)):
        to_tile, to_span = word(table, 1), word(table, 2)
        addresses.append(base + tile * to_tile + span * to_span)
        strides.append(word(table, 3))
        next_slab = tiles_on * to_tile + select(last, plan.slab_spans * to_span, 0)
        aheads.append(select(plan.ahead_spans != 0, plan.ahead_spans * to_span, next_slab))
    return Strip(
        codes=addresses[0],
        scales=addresses[1],
        codes_stride=strides[0],
        scales_stride=strides[1],
        width=plan.width,
        channel=column,
        channels=plan.n - column,
        columns=plan.k - span * plan.span_chunks * CHUNK,
        chunks=minimum(plan.spans - span, plan.slab_spans) * plan.span_chunks,
        chunk_size=word(plan.codes_strides, 2) // plan.span_chunks,
        codes_ahead=aheads[0],
        scales_ahead=aheads[1],
        panel=workspace + plan.panel,
    )


class _Block(NamedTuple):
    """One row's totals for `columns` columns from `left` on, `stride` bytes from strip to strip."""

    totals: Word
    stride: Word
    left: Word
    columns: Word


def finish(
    dtype: str,
    bias_dtype: str | None,
    activation: Activation | None,
    plan_address: Value,
    header: Value,
    block_address: Value,
    scale: Value,
) -> None:
    """Scale, add the bias, activate, round and store. Integers have none of those, and 0 for NaN."""
    plan, row, block = read(Plan, plan_address), read(Header, header), read(_Block, block_address)
    totals = Variable(block.totals)
    factor, scale = row.factor.astype(U32).view(F32), scale.astype(U32).view(F32)
    for strip in loop(block.left, block.left + block.columns, plan.width):
        for column in loop(strip, minimum(strip + plan.width, plan.n), TILE_ROWS):
            y = load(F32 * TILE_ROWS, totals.value, 4 * (column - strip))
            y = (
                select(scale != scale, 0, y.view(I32) + factor.view(I32))
                if "int" in dtype
                else y * factor * scale
            )
            if bias_dtype:
                y = y + Run(bias_dtype, row.bias, plan.bias_stride, plan.n).load(column, TILE_ROWS)
            y = activation(VectorMaths(dtype), y) if activation else y
            Run(dtype, row.out, plan.out_stride, plan.n).store(column, y)
        totals.value = totals.value + block.stride
