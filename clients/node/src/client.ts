/** Connecting, and the calls that belong to no one region. */

import { setTimeout as sleep } from "node:timers/promises";
import { ChannelCredentials } from "@grpc/grpc-js";
import { Connection, LONGEST_TIMER_MS, rpc } from "./connection.js";
import { FerryError } from "./errors.js";
import { Priority } from "./generated/gpuferry/v1/ferry_pb.js";
import type * as pb from "./generated/gpuferry/v1/ferry_pb.js";
import { allExact, type Int } from "./integers.js";
import { Region, RemoteRegion } from "./regions.js";
import { Selection } from "./selection.js";
import { address, defaultTarget } from "./target.js";
import { Transfer } from "./transfer.js";

const RETRY_MS = 100;
const PRIORITIES = { high: Priority.HIGH, normal: Priority.UNSPECIFIED, low: Priority.LOW };

export interface ConnectOptions {
  /** A label for the daemon's status and logs. */
  name?: string;
  /** Seconds to wait for the daemon to appear, and later to show that it lives. Default: 10. */
  timeout?: number;
  /** For a daemon that serves clients over TLS. */
  credentials?: ChannelCredentials;
}

export interface AllocateOptions {
  /** As NumPy or PyTorch spells it. Default: "uint8". */
  dtype?: string;
  /** "cpu", a GPU's UUID, or "cuda:N" as the daemon counts. Default: "cpu". */
  device?: string;
}

export interface TransferOptions {
  /** Sent to the owner of the other side once the bytes have arrived. */
  notify?: Uint8Array | string;
  /** Seconds after which the transfer fails. Default: 60. */
  timeout?: number;
  /** Transfers that must succeed first. If one fails, this one is cancelled. */
  after?: readonly Transfer[];
  priority?: keyof typeof PRIORITIES;
  /** Default: the fastest that works. */
  transport?: "local" | "rdma" | "tcp";
  /** Refuse rather than bounce through host memory. */
  direct?: boolean;
  /** Short text that listings and logs show. */
  label?: string;
}

export type TransferFilters = Partial<Omit<pb.TransfersRequest, "$typeName" | "$unknown">>;

/** A token stands for all that it reaches. Two equally long lists make one transfer. */
export type Side = Selection | string | readonly (Selection | string)[];

/** `target` is a daemon's run directory, "grpc+unix:///path" or "grpc://host:port". */
export async function connect(
  target?: string,
  { name, timeout = 10, credentials = ChannelCredentials.createInsecure() }: ConnectOptions = {},
): Promise<Client> {
  if (!(timeout > 0)) throw new FerryError("INVALID_ARGUMENT", "timeout: must be positive");
  const patienceMs = Math.min(timeout * 1000, LONGEST_TIMER_MS);
  const deadline = performance.now() + patienceMs;
  for (;;) {
    const where = target ?? defaultTarget();
    const connection = new Connection(address(where), credentials, patienceMs);
    try {
      await connection.attach(name);
      return new Client(connection);
    } catch (error) {
      if (!(error instanceof FerryError)) throw error;
      connection.end(error);
      if (error.code !== "UNAVAILABLE" || performance.now() >= deadline) {
        throw new FerryError(error.code, `cannot attach to ${where}: ${error.message}`);
      }
    }
    await sleep(RETRY_MS);
  }
}

/** Keeps the process alive until it is closed. */
export class Client {
  readonly #connection: Connection;
  #lastId = 0n;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** A region of zeroed memory. */
  async allocate(shape: Int | readonly Int[], options: AllocateOptions = {}): Promise<Region> {
    const request = { ...options, shape: allExact("shape", shape) };
    const { region, part } = await this.#connection.call(rpc.allocate, request);
    return new Region(this.#connection, region, [part!]);
  }

  async open(token: string): Promise<RemoteRegion> {
    const opened = await this.#connection.call(rpc.open, { token });
    return new RemoteRegion(this.#connection, token, opened);
  }

  /** Starts a transfer from this client's own regions. Resolves once it is queued. */
  put(source: Side, destination: Side, options: TransferOptions = {}): Promise<Transfer> {
    return this.#submit(rpc.put, source, destination, options);
  }

  /** Starts a transfer into this client's own regions. Resolves once it is queued. */
  get(source: Side, destination: Side, options: TransferOptions = {}): Promise<Transfer> {
    return this.#submit(rpc.get, source, destination, options);
  }

  status(): Promise<pb.StatusResponse> {
    return this.#connection.call(rpc.status, {});
  }

  /** The running and recent transfers of this client's tenant. */
  transfers(filters: TransferFilters = {}): Promise<pb.TransfersResponse> {
    return this.#connection.call(rpc.transfers, filters);
  }

  /** Cancels its transfers and ends its regions and tokens. Closing again is harmless. */
  async close(): Promise<void> {
    try {
      await this.#connection.call(rpc.detach, {});
    } catch (error) {
      // The farewell may overtake the answer, and a client that has lost its daemon is closed.
      if (!isEnding(error)) throw error;
    } finally {
      this.#connection.end(new FerryError("CANCELLED", "the client was closed"));
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #submit(
    method: typeof rpc.put | typeof rpc.get,
    source: Side,
    destination: Side,
    options: TransferOptions,
  ): Promise<Transfer> {
    const { notify, timeout, after = [], priority = "normal", transport, direct, label } = options;
    const connection = this.#connection;
    if (connection.ended) throw new FerryError("UNAVAILABLE", connection.ended.message);
    if (!Object.hasOwn(PRIORITIES, priority)) {
      throw new FerryError("INVALID_ARGUMENT", `priority: ${priority} is not high, normal or low`);
    }
    const encode = (side: Side) => [side].flat().map((it) => Selection.encode(it, connection));
    const fields = {
      id: ++this.#lastId,
      sources: encode(source),
      destinations: encode(destination),
      notify: notify === undefined ? undefined : Buffer.from(notify),
      timeout,
      after: after.map((it) => Transfer.encode(it, connection)),
      priority: PRIORITIES[priority],
      transport,
      direct,
      label,
    };
    const transfer = new Transfer(connection, fields.id);
    try {
      await connection.call(method, { transfer: fields });
    } catch (error) {
      if (!isEnding(error)) throw error;
      // Refused, or accepted and the answer lost? A refusal is an outcome too, so `wait` tells.
      await transfer.wait();
    }
    return transfer;
  }
}

function isEnding(error: unknown): boolean {
  return error instanceof FerryError && ["UNAVAILABLE", "CANCELLED"].includes(error.code);
}
