/** A transfer that the daemon has accepted, and how it ends. */

import { type Connection, rpc } from "./connection.js";
import { decodeError, FerryError, TimeoutError } from "./errors.js";
import type { Outcome } from "./generated/gpuferry/v1/ferry_pb.js";

export type Receipt = Pick<
  Outcome,
  "nbytes" | "seconds" | "waited" | "transport" | "path" | "staged" | "reason"
>;

export class Transfer {
  readonly #connection: Connection;
  readonly #id: bigint;
  /** Kept here, since the daemon remembers only a client's latest outcomes. */
  #outcome?: Outcome;

  constructor(connection: Connection, id: bigint) {
    this.#connection = connection;
    this.#id = id;
  }

  static encode(transfer: Transfer, sender: Connection): bigint {
    if (transfer.#connection !== sender) {
      throw new FerryError("INVALID_ARGUMENT", "after: a transfer belongs to another client");
    }
    return transfer.#id;
  }

  /** The receipt, or the failure. After `timeout` seconds, `TimeoutError`: it goes on. */
  async wait({ timeout }: { timeout?: number } = {}): Promise<Receipt> {
    const outcome = this.#outcome ?? (await this.#ask(timeout));
    if (!outcome) throw new TimeoutError(`the transfer did not end within ${timeout} s`);
    this.#outcome = outcome;
    const { error, nbytes, seconds, waited, transport, path, staged, reason } = outcome;
    if (error) throw decodeError(error.code, error.message, error.outcomeUnknown);
    return { nbytes, seconds, waited, transport, path, staged, reason };
  }

  /** Only asks. `wait` marks the end, and may still succeed. */
  async cancel(): Promise<void> {
    await this.#connection.call(rpc.cancel, { id: this.#id });
  }

  async #ask(timeout: number | undefined): Promise<Outcome | undefined> {
    try {
      return (await this.#connection.call(rpc.wait, { id: this.#id, timeout })).outcome;
    } catch (error) {
      if (!(error instanceof FerryError) || error.code === "INVALID_ARGUMENT") throw error;
      // It is the question that failed, which says nothing of the transfer.
      throw new FerryError(error.code, error.message, true);
    }
  }
}
