/** Needs two running daemons, which tests/clients/test_node.py provides. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { afterEach, beforeEach, test } from "node:test";
import { type Client, type Code, connect, FerryError, TimeoutError } from "gpuferry";

const { NEAR, FAR } = process.env;
assert.ok(NEAR && FAR, "set NEAR and FAR to the run directories of two daemons");

let ferry: Client;
let owner: Client;

beforeEach(async () => {
  [ferry, owner] = await Promise.all([connect(NEAR, { name: "from node" }), connect(FAR)]);
});
afterEach(() => Promise.all([ferry.close(), owner.close()]));

function fails(call: Promise<unknown>, code: Code, message = /./): Promise<void> {
  return assert.rejects(call, { constructor: FerryError, code, message, outcomeUnknown: false });
}

/** A region here that holds `data`, and an empty one like it on the other node. */
async function pair(data: Uint8Array, shape = [data.length], device = "cpu") {
  const mine = await ferry.allocate(shape, { device });
  await mine.write(data);
  const owned = await owner.allocate(shape, { device });
  const token = await owned.share({ write: true });
  return { mine, owned, token, theirs: await ferry.open(token) };
}

for (const device of ["cpu", "cuda:0"]) {
  test(`several chunks cross nodes and come back on ${device}`, async () => {
    const data = randomBytes((9 << 20) + 3);
    const { mine, owned, theirs } = await pair(data, [data.length], device);
    const put = await ferry.put(mine, theirs, { notify: "there", priority: "high" });
    const back = await ferry.allocate(data.length, { device });
    const get = await ferry.get(theirs, back, { after: [put] });
    assert.equal((await get.wait()).nbytes, BigInt(data.length));
    assert.notEqual((await put.wait()).transport, "local");
    assert.equal(String(await owned.receive({ timeout: 0 })), "there");
    assert.ok(data.equals(await owned.read()));
    assert.ok(data.equals(await back.read()));
  });
}

test("a lease reaches only its selection, and ends with its transfer", async () => {
  const mine = await ferry.allocate([2, 2]);
  await mine.write(Buffer.from("abcd"));
  const owned = await owner.allocate([4, 2]);
  const lease = await owned.select([3, 1]).lease({ write: true });
  await assert.rejects(lease.wait({ timeout: 0.01 }), TimeoutError);
  assert.equal(lease.done(), false);
  const receipt = await (await ferry.put(mine, lease.token, { label: "req-17" })).wait();
  await lease.wait({ timeout: 5 });
  assert.ok(lease.done() && receipt.waited <= receipt.seconds);
  assert.equal(String(await owned.read()), "\0\0cd\0\0ab");
  await fails(ferry.open(lease.token), "PERMISSION_DENIED", /lease has ended/);
  const [here, there] = await Promise.all(
    [ferry, owner].map(async (it) => (await it.transfers({ label: "req-17" })).transfers[0]),
  );
  assert.equal(here!.id, there!.id);
});

test("a lease fails if it is cancelled, or its holder goes", async () => {
  const owned = await owner.allocate(8);
  const [cancelled, abandoned] = await Promise.all([owned.lease(), owned.lease()]);
  await cancelled.cancel();
  assert.ok(cancelled.done());
  await fails(cancelled.wait(), "CANCELLED");
  await ferry.open(abandoned.token);
  await ferry.close();
  await fails(abandoned.wait({ timeout: 2 }), "UNAVAILABLE", /holder 'from node'/);
});

test("selections move only what they name", async () => {
  const { mine, owned, theirs } = await pair(Buffer.from("abcdefghijkl"), [3, 4]);
  const sources = [mine.select([2, 0], { step: 2 }), mine.select("...", -1), mine.spans([5, 1], 1)];
  const destinations = [
    theirs.select({ stop: 2 }, { start: 0n, stop: 2 }),
    theirs.part(0).select({}, 3),
    theirs.spans(8, 2),
  ];
  await (await ferry.put(sources, destinations)).wait();
  assert.equal(String(await owned.read()), "ik\0dac\0hfb\0l");
  assert.throws(() => theirs.part("absent"), { code: "INVALID_ARGUMENT" });
});

test("write and read take offsets, views and nothing at all", async () => {
  const region = await ferry.allocate([2, 2], { dtype: "int16" });
  assert.deepEqual(region.parts[0].strides, [4n, 2n]);
  await region.write(Int16Array.of(1, 2, 3).subarray(1), { offset: 2 });
  await region.write(Buffer.of());
  assert.deepEqual([...(await region.read({ offset: 2n, length: 3 }))], [2, 0, 3]);
  assert.equal((await region.read({ length: 0 })).length, 0);
  await fails(region.read({ offset: 4, length: 5 }), "INVALID_ARGUMENT");
  await fails(region.write("text" as never), "INVALID_ARGUMENT", /^data/);
});

test("a write that does not fit changes nothing", async () => {
  const region = await ferry.allocate(20 << 20);
  await fails(region.write(Buffer.alloc(20 << 20, 1), { offset: 1 }), "INVALID_ARGUMENT");
  await fails(region.write(Buffer.alloc(20 << 20, 1), { offset: -1 }), "INVALID_ARGUMENT");
  assert.ok(!(await region.read()).includes(1));
});

test("64-bit numbers arrive exactly or are refused", async () => {
  const region = await ferry.allocate(8);
  await fails(region.read({ offset: 2n ** 53n + 1n }), "INVALID_ARGUMENT", /9007199254740993/);
  await fails(region.read({ offset: 2 ** 53 }), "INVALID_ARGUMENT", /^offset.*safe integer/);
  await fails(ferry.allocate([1.5]), "INVALID_ARGUMENT", /^shape/);
  // Wrapped around to 64 bits, each of these would be accepted.
  await fails(region.read({ offset: 2n ** 64n }), "INVALID_ARGUMENT", /offset/);
  await fails(region.write(Buffer.of(1), { offset: 2n ** 64n }), "INVALID_ARGUMENT", /offset/);
  await fails(ferry.allocate(2n ** 64n + 1n), "INVALID_ARGUMENT", /int64/);
});

test("refusals and outcomes carry the daemon's code and message", async () => {
  const { mine, owned, token, theirs } = await pair(Buffer.from("data"));
  await fails(ferry.allocate(2 ** 40), "RESOURCE_EXHAUSTED");
  await fails(ferry.put(theirs, mine), "INVALID_ARGUMENT", /caller's own/);
  await fails(ferry.put(mine, theirs, { priority: "top" as never }), "INVALID_ARGUMENT", /top/);
  const readOnly = await ferry.open(await owned.share());
  assert.deepEqual([readOnly.readable, readOnly.writable], [true, false]);
  await fails((await ferry.put(mine, readOnly)).wait(), "PERMISSION_DENIED");
  await owned.revoke(token);
  await fails((await ferry.put(mine, theirs)).wait(), "PERMISSION_DENIED", /revoked/);
  assert.deepEqual(await owned.read(), Buffer.alloc(4));
  await owned.close();
  await owned.close();
  await fails(owned.read(), "NOT_FOUND");
});

test("another client's regions and transfers are refused", async () => {
  const { mine, owned, theirs } = await pair(Buffer.from("data"));
  await fails(ferry.put(owned, theirs), "INVALID_ARGUMENT", /another client/);
  const after = [await owner.put(owned, await owner.allocate(4))];
  await fails(ferry.put(mine, theirs, { after }), "INVALID_ARGUMENT", /another client/);
});

test("an empty notification differs from none", async () => {
  const { owned, theirs } = await pair(Buffer.of(1));
  await assert.rejects(owned.receive({ timeout: 0.01 }), TimeoutError);
  const coming = owned.receive();
  await theirs.notify("");
  assert.deepEqual(await coming, Buffer.of());
});

test("a call may wait far longer than the connection's timeout", async () => {
  await using client = await connect(`grpc+unix://${NEAR}/grpc.sock`, { timeout: 0.5 });
  await using region = await client.allocate(1);
  await assert.rejects(region.receive({ timeout: 1.6 }), TimeoutError);
});

test("closing ends the client and the calls that it waits on", async () => {
  await using observer = await connect(NEAR);
  const names = async () => (await observer.status()).clients.map(({ name }) => name);
  const region = await ferry.allocate(1);
  const waiting = assert.rejects(region.receive(), FerryError);
  assert.ok((await names()).includes("from node"));
  await ferry.close();
  await waiting;
  assert.ok(!(await names()).includes("from node"));
  await fails(region.read(), "UNAVAILABLE", /closed/);
  await fails(ferry.put(region, region), "UNAVAILABLE", /closed/);
});

test("connect says which daemon is missing", async () => {
  await fails(connect(`${NEAR}/absent`, { timeout: 0.3 }), "UNAVAILABLE", /absent: there is no socket there \(ENOENT\)$/);
});
