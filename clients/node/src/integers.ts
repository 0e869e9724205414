/** 64-bit arguments, which a `number` cannot always hold. */

import { FerryError } from "./errors.js";

export type Int = number | bigint;

/** Refuses a `number` that may have been rounded. The encoder checks the field's range. */
export function exact(argument: string, value: Int): bigint {
  if (typeof value === "bigint" || Number.isSafeInteger(value)) return BigInt(value);
  throw new FerryError("INVALID_ARGUMENT", `${argument}: ${value} is not a safe integer or bigint`);
}

export function exactIfGiven(argument: string, value: Int | undefined): bigint | undefined {
  return value === undefined ? undefined : exact(argument, value);
}

export function allExact(argument: string, values: Int | Iterable<Int>): bigint[] {
  return Array.from(typeof values === "object" ? values : [values], (it) => exact(argument, it));
}
