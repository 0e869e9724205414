/** The client's own regions, and other clients' behind their tokens. */

import { type Connection, rpc } from "./connection.js";
import { FerryError, TimeoutError } from "./errors.js";
import type { OpenResponse } from "./generated/gpuferry/v1/ferry_pb.js";
import type { Part } from "./generated/gpuferry/v1/memory_pb.js";
import { exact, exactIfGiven, type Int } from "./integers.js";
import { Indexable } from "./selection.js";

/** The daemon takes chunks under 4 MiB. */
const CHUNK_BYTES = 2 << 20;

export interface ShareOptions {
  /** Holders may get from the region. Default: true. */
  read?: boolean;
  /** Holders may put to it. Default: false. */
  write?: boolean;
  /** Seconds until the token expires. Default: never. */
  ttl?: number;
}

/** Memory that the daemon holds for this client. */
export class Region extends Indexable {
  readonly #region: bigint;

  constructor(
    connection: Connection,
    region: bigint,
    readonly parts: readonly [Part],
  ) {
    super(connection, { target: { case: "region", value: region } });
    this.#region = region;
  }

  /** Leave `data` unchanged until this resolves. */
  async write(data: ArrayBufferView, { offset = 0 }: { offset?: Int } = {}): Promise<void> {
    if (!ArrayBuffer.isView(data)) {
      throw new FerryError("INVALID_ARGUMENT", "data: must be a Buffer, typed array or DataView");
    }
    const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    const first = exact("offset", offset);
    if (first < 0) throw new FerryError("INVALID_ARGUMENT", `offset: ${first} is negative`);
    const chunks = [];
    for (let at = 0; at === 0 || at < bytes.length; at += CHUNK_BYTES) {
      const chunk = bytes.subarray(at, at + CHUNK_BYTES);
      chunks.push({ region: this.#region, offset: first + BigInt(at), data: chunk });
    }
    // Each chunk is checked alone. With the last one first, a write too long changes nothing.
    await this.connection.upload(rpc.write, chunks.reverse());
  }

  /** By default, all of the region. */
  async read({ offset = 0, length }: { offset?: Int; length?: Int } = {}): Promise<Buffer> {
    const request = {
      region: this.#region,
      offset: exact("offset", offset),
      length: exactIfGiven("length", length),
    };
    const chunks: Uint8Array[] = [];
    await this.connection.download(rpc.read, request, ({ data }) => chunks.push(data));
    return Buffer.concat(chunks);
  }

  /** Makes a token. Whoever holds it has its rights, on any node. */
  async share({ read = true, write = false, ttl }: ShareOptions = {}): Promise<string> {
    const request = { region: this.#region, read, write, ttl };
    return (await this.connection.call(rpc.share, request)).token;
  }

  /** Resolves once nothing reaches the region through the token. */
  async revoke(token: string): Promise<void> {
    await this.connection.call(rpc.revoke, { region: this.#region, token });
  }

  /** The oldest notification. Throws `TimeoutError` if none comes within `timeout` seconds. */
  async receive({ timeout }: { timeout?: number } = {}): Promise<Buffer> {
    const { payload } = await this.connection.call(rpc.receive, { region: this.#region, timeout });
    if (!payload) throw new TimeoutError(`no notification came within ${timeout} s`);
    return Buffer.from(payload);
  }

  /** Ends the region, its tokens and their transfers. Closing again is harmless. */
  async close(): Promise<void> {
    if (!this.connection.ended) await this.connection.call(rpc.close, { region: this.#region });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** The region behind a token. It holds nothing, so it needs no closing. */
export class RemoteRegion extends Indexable {
  readonly parts: readonly Part[];
  readonly readable: boolean;
  readonly writable: boolean;
  readonly #token: string;

  constructor(connection: Connection, token: string, opened: OpenResponse) {
    super(connection, { target: { case: "token", value: token } });
    this.parts = opened.parts;
    this.readable = opened.read;
    this.writable = opened.write;
    this.#token = token;
  }

  /** One part, by name or position. */
  part(key: string | number): Indexable {
    const part = typeof key === "number" ? key : this.parts.findIndex(({ name }) => name === key);
    if (!this.parts[part]) throw new FerryError("INVALID_ARGUMENT", `part: there is no ${key}`);
    return new Indexable(this.connection, this.narrowed({ part }));
  }

  /** Sends the region's owner a notification, with no transfer. */
  async notify(payload: Uint8Array | string): Promise<void> {
    await this.connection.call(rpc.notify, { token: this.#token, payload: Buffer.from(payload) });
  }
}
