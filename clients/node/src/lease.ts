/** A token for one selection, and the wait for its transfers. */

import { type Connection, LONGEST_TIMER_MS, rpc } from "./connection.js";
import { decodeError, FerryError, TimeoutError } from "./errors.js";

export interface LeaseOptions {
  /** Holders may put to the selection. Otherwise they may get from it. Default: false. */
  write?: boolean;
  /** How many transfers must succeed. Default: 1. */
  transfers?: number;
  /** Seconds after which the lease fails. Default: 60. */
  timeout?: number;
}

/** However it ends, its memory is then quiet and its token is dead. */
export class Lease {
  readonly #connection: Connection;
  readonly #id: bigint;
  /** One call awaits its end from the start, so that `done` need ask nobody. */
  readonly #ending: Promise<Error | undefined>;
  #done = false;

  constructor(
    connection: Connection,
    id: bigint,
    /** Send it to whoever is to put or get, on any node. */
    readonly token: string,
  ) {
    this.#connection = connection;
    this.#id = id;
    this.#ending = connection
      .call(rpc.wait, { lease: id })
      .then(
        ({ outcome }) => outcome?.error && decodeError(outcome.error.code, outcome.error.message),
        (error: Error) => error,
      )
      .finally(() => (this.#done = true));
  }

  /** Resolves once all its transfers have succeeded. After `timeout` seconds, `TimeoutError`. */
  async wait({ timeout = Infinity }: { timeout?: number } = {}): Promise<void> {
    if (!(timeout >= 0)) throw new FerryError("INVALID_ARGUMENT", "timeout: must not be negative");
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<Error>((resolve) => {
      if (timeout * 1000 > LONGEST_TIMER_MS) return;
      const error = new TimeoutError(`the lease did not end within ${timeout} s`);
      timer = setTimeout(resolve, timeout * 1000, error);
    });
    const error = await Promise.race([this.#ending, late]);
    clearTimeout(timer);
    if (error) throw error;
  }

  /** Whether it has ended, in any way. */
  done(): boolean {
    return this.#done;
  }

  /** Ends it, unless it has ended. Resolves once its memory is quiet. */
  async cancel(): Promise<void> {
    if (!(this.#done || this.#connection.ended)) {
      await this.#connection.call(rpc.cancel, { lease: this.#id });
    }
    await this.#ending;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.cancel();
  }
}
