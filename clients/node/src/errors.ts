/** What the client throws. */

import { status } from "@grpc/grpc-js";

export type Code = keyof typeof status;

export class FerryError extends Error {
  override readonly name = "FerryError";

  constructor(
    /** The name of its gRPC status code, such as "PERMISSION_DENIED". */
    readonly code: Code,
    message: string,
    /** Contact was lost at a moment when the transfer may already have succeeded. */
    readonly outcomeUnknown = false,
  ) {
    super(message);
  }
}

/** A `wait` or `receive` ran out of time. Nothing was cancelled. */
export class TimeoutError extends Error {
  override readonly name = "TimeoutError";
}

export function decodeError(code: number, message: string, outcomeUnknown = false): FerryError {
  return new FerryError((status[code] ?? "UNKNOWN") as Code, message, outcomeUnknown);
}
