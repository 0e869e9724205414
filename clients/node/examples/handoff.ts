/** Hands 10 MiB from one daemon to another: node handoff.js SENDER_RUN_DIR RECEIVER_RUN_DIR */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { connect } from "gpuferry";

const SHAPE = [10, 1 << 20];
const data = randomBytes(10 << 20);

await using sender = await connect(process.argv[2], { name: "sender" });
await using receiver = await connect(process.argv[3], { name: "receiver" });

const inbox = await receiver.allocate(SHAPE);
const token = await inbox.share({ write: true });

const outbox = await sender.allocate(SHAPE);
await outbox.write(data);
const transfer = await sender.put(outbox, await sender.open(token), { notify: "req-17" });
const { nbytes, transport } = await transfer.wait();

const notification = await inbox.receive({ timeout: 5 });
assert.ok(data.equals(await inbox.read()), "the bytes differ");
console.log(`${notification}: ${nbytes} bytes arrived intact by ${transport}`);
