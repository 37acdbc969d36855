-- Runs a batch of steps on token buckets, atomically, and returns each bucket as it was before.
-- The caller derives every result from that. internal/bucket has the same arithmetic in Go,
-- internal/remote/plan.go writes the steps, and docs/redis.md describes the stored format.
--
-- KEYS      the buckets, then the fleet's key if a step uses it
-- ARGV[1]   the plan: the caller's time on the shared timeline, then the steps
-- ARGV[2..] names that steps refer to: rules, which are hash fields, or a member of the fleet
--
-- The reply is Redis's time, the size of the fleet, a SHORT value for each bucket, and then a note
-- for each bucket whose value does not say it all: its key's number, its field and its value.
--
-- Every number is an integer below 2^53. An amount is whole + part/unit tokens.
-- The loop is one block on purpose: locals are several times cheaper here than tables and calls.

local TAKE, FIRST, CHECK, COMMIT, ADJUST, CANCEL, PEEK, RESET, PROBE, COUNT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local STRICT, FADE = 1, 2
local STEP = '<i1i1i1i2i2i2i6i7i7i7i7i7i7i7i7i7'
local SHORT, LONG = '<i6i7i7i5', '<i6i7i7i5i7' -- whole, part, stamp, expiry, and due unless it is the stamp
local MISSING = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local TOLERANCE, MAX_DEBT = 1000, 1e14
local call, try, KEYS = redis.call, redis.pcall, KEYS

local pack, read
local struct = rawget(_G, 'struct')
if struct then
  pack, read = struct.pack, struct.unpack
else -- miniredis has no struct library; these handle little-endian signed integers
  function pack(format, ...)
    local values, bytes, i = { ... }, {}, 0
    for size in format:gmatch('%d') do
      i = i + 1
      for _ = 1, tonumber(size) do
        local rest = math.floor(values[i] / 256)
        bytes[#bytes + 1] = string.char(values[i] - rest * 256)
        values[i] = rest
      end
    end
    return table.concat(bytes)
  end
  function read(format, s, at)
    local values = {}
    for size in format:gmatch('%d') do
      local bytes = { s:byte(at, at + size - 1) }
      local v = (bytes[#bytes] + 128) % 256 - 128
      for i = #bytes - 1, 1, -1 do v = v * 256 + bytes[i] end
      values[#values + 1] = v
      at = at + size
    end
    values[#values + 1] = at
    return unpack(values)
  end
end

-- Returns (a*b + c) / d and the remainder. A quotient past 2^53 is only close, which is enough.
local function muldiv(a, b, c, d)
  local x = a * b + c
  if x < 2 ^ 52 then
    local r = x % d
    return (x - r) / d, r
  end
  local br, r = math.fmod(b, d), math.fmod(c, d)
  local bq, q = (b - br) / d, (c - r) / d
  while a > 0 do
    if a % 2 == 1 then
      a, q, r = a - 1, q + bq, r + br
      if r >= d then q, r = q + 1, r - d end
    end
    a, bq, br = a / 2, bq * 2, br * 2
    if br >= d then bq, br = bq + 1, br - d end
  end
  return q, r
end

-- Returns the balance that grows to the capacity in exactly t.
local function fullAfter(t, cap, capPart, gain, unit)
  local w, p = muldiv(t, gain, unit - 1 - capPart, unit)
  if cap - w < -MAX_DEBT then return -MAX_DEBT, 0 end
  return cap - w, unit - 1 - p
end

-- Returns the capacity, gain, unit and timeline in a field, or nothing if it is not a rule.
local function parse(field)
  if #field > 34 or not field:find('^\1[sc]') then return end
  local numbers, v, weight = {}, 0, 1
  for _, byte in ipairs({ field:byte(3, -1) }) do
    v, weight = v + byte % 128 * weight, weight * 128
    if byte < 128 then
      numbers[#numbers + 1] = v
      v, weight = 0, 1
    end
  end
  local cap, capPart, gain, unit = unpack(numbers)
  if #numbers == 4 and weight == 1 and cap <= 1e12 and capPart < unit and gain > 0 and math.max(gain, unit) <= 2 ^ 52 then
    return cap, capPart, gain, unit, field:byte(2) == 99
  end
end

-- The caller's time stands unless Redis's clock contradicts it.
local clock = call('TIME')
local time = clock[1] * 1000000 + clock[2]
local latest, seconds, plan = time + TOLERANCE, clock[1] + 0, ARGV[1]
local shared, at = read('<i7', plan, 1)
if shared > time or shared < time - TOLERANCE then shared = time end

local reply, notes, members = { '' }, nil, 0
local open -- by key: the buckets that a later step returns to
local granted, broken, delay -- the verdict on one call, from its FIRST and CHECK steps to its COMMIT steps
local lastTTL, lastTTLText
local absent -- the last key was missing, so the next is likely to be

while at <= #plan do
  local kind, final, mode, first, last, name, newCap, newCapPart, newGain, newUnit, now, n, nPart, a, b, c, rest =
    read(STEP, plan, at)
  at, name = rest, ARGV[name]
  local newOwn = now >= 0
  if not newOwn then now = shared end

  if kind >= PROBE then -- not about a bucket
    local key, result = KEYS[first], nil
    if kind == PROBE then -- a write that leaves nothing behind
      result = try('HSET', key, 'tokenbucket probe', '')
      if result == 1 then call('HDEL', key, 'tokenbucket probe') end
    elseif kind == COUNT then
      result = try('ZCARD', key)
    else -- join the fleet for n microseconds; 0 leaves it
      result = try('ZADD', key, string.format('%d', time + n), name)
      if type(result) == 'number' then
        call('EXPIRE', key, '60')
        call('ZREMRANGEBYSCORE', key, '0', string.format('%d', time))
        result = call('ZCARD', key)
      end
    end
    if type(result) == 'table' then -- an error must not hide what earlier steps have charged
      if first == 1 and not result.err:find('WRONGTYPE') then return result end
    elseif kind ~= PROBE then
      members = result
    end
    last = 0
  end

  for k = first, last do
    -- Load. stored is the field in Redis, field the rule in force; both are nil for a missing key.
    local key, kept = KEYS[k], open and open[k]
    local stored, field, dirty, bad, value, whole, part, stamp, expiry, due
    local cap, capPart, gain, unit, own = newCap, newCapPart, newGain, newUnit, newOwn
    if kept then
      field, whole, part, stamp, due, dirty, stored, expiry, bad = unpack(kept, 1, 9)
      if field and field ~= name and not bad then cap, capPart, gain, unit, own = parse(field) end
    else
      value = not absent and try('HGET', key, name)
      absent = not value and call('EXISTS', key) == 0
      if absent then reply[k + 1] = MISSING end
    end
    if not (kept or absent) then
      field = name
      if not value then
        local hash = try('HGETALL', key)
        field, value = hash[1] or '', hash.err and hash or #hash == 2 and hash[2] or ''
        if field ~= name then cap, capPart, gain, unit, own = parse(field) end
      end
      local size = #value
      if size == 25 then
        whole, part, stamp, expiry = read(SHORT, value, 1)
        due = stamp
      elseif size == 32 then
        whole, part, stamp, expiry, due = read(LONG, value, 1)
      elseif type(value) == 'table' and not value.err:find('WRONGTYPE') then
        return value
      end
      stored = field
      if not (whole and cap) or expiry <= 0 or whole > cap or part < 0 or part >= unit or stamp < 0 then
        bad = true
      elseif stamp > latest and not own then -- Redis's clock stepped back
        due = math.max(due - (stamp - time), 0)
        stamp, dirty = time, true
      end
      if size == 25 and field == name and not bad then
        reply[k + 1] = value
      else
        reply[k + 1] = MISSING
        local f, v = bad and field:sub(1, 1) or field, bad and '' or value
        notes = notes or {}
        notes[#notes + 1] = pack('<i2i1i1', k, #f, #v) .. f .. v
      end
    end
    if final == 0 and not kept then
      open, kept = open or {}, { field, whole, part, stamp, due, dirty, stored, expiry, bad }
      open[k] = kept
    end

    if kind == FIRST then granted, broken, delay = true, false, b end
    if kind == RESET and not bad then
      field, dirty = nil, true
    elseif bad or own ~= newOwn or mode == STRICT and field and now < stamp then
      broken = true
    elseif kind ~= PEEK and not (broken and kind == COMMIT) then
      -- Refill under the rule in force, then change to the caller's.
      if not field then
        whole, part, stamp, due = cap, capPart, now, 0
      elseif now > stamp then
        local w, p = 0, (now - stamp) * gain + part
        if p >= unit then w, p = muldiv(now - stamp, gain, part, unit) end
        whole, part, stamp = whole + w, p, now
        if whole > cap or whole == cap and part > capPart then whole, part = cap, capPart end
      end
      if field and field ~= name then
        part, dirty = muldiv(part, newUnit, 0, unit), true
        cap, capPart, gain, unit = newCap, newCapPart, newGain, newUnit
        if whole > cap or whole == cap and part > capPart then whole, part = cap, capPart end
      end
      field, dirty = name, dirty or own

      if kind == TAKE then -- a calls that cost n each
        if n > 0 and whole >= n and a > 0 then
          whole, dirty = whole >= n * a and whole - n * a or whole % n, true
          if due < stamp then due = stamp end
        end
      elseif kind <= COMMIT then -- one bucket of a call that costs n, and waits at most a and at least b
        local wait = 0
        if n > 0 and whole < n then wait = muldiv(n - whole - 1, unit, unit - part + gain - 1, gain) end
        if kind ~= COMMIT then
          if n > cap or wait > a or n > 0 and whole <= -MAX_DEBT then granted = false end
          if wait > delay then delay = wait end
        elseif granted and n > 0 then
          if wait < delay then -- charged as of the time when the call proceeds
            local w, p = fullAfter(delay, cap, capPart, gain, unit)
            if w < whole or w == whole and p < part then whole, part = w, p end
          end
          whole, dirty = whole - n, true
          if due < stamp + delay then due = stamp + delay end
        end
      else
        if kind == ADJUST then -- lower to a + b/unit, then charge n + nPart/unit, but not to below c
          if a < whole or a == whole and b < part then whole, part = a, b end
          local w, p = whole - n, part - nPart
          if p < 0 then w, p = w - 1, p + unit end
          if w >= c or n < 0 then
            whole, part = w, p
          elseif whole >= c then
            whole, part = c, 0
          end
        elseif due == a then -- CANCEL n that moved due from b to a, and held back c + nPart/unit of refill
          whole = whole + n
          local w, p
          if a > stamp then w, p = fullAfter(a - stamp, cap, capPart, gain, unit) end
          if c + nPart == 0 or w == whole and p == part then whole, part, due = whole + c, part + nPart, b end
        elseif due <= stamp and a <= stamp then -- CANCEL with nobody waiting: with mode FADE, less what was earned back
          local w, p = muldiv(mode == FADE and stamp - a or 0, gain, 0, unit)
          if w < n then whole, part = whole + n - w - 1, part + unit - p end
        end
        if part >= unit then whole, part = whole + 1, part - unit end
        if whole > cap or whole == cap and part > capPart then whole, part = cap, capPart end
        dirty = true
      end
    end

    -- Store, on the last step that uses the key.
    if final == 0 then
      if kind ~= FIRST and kind ~= CHECK then
        kept[1], kept[2], kept[3], kept[4], kept[5], kept[6] = field, whole, part, stamp, due, dirty
      end
    elseif dirty then
      if field then
        -- The key outlives its refill by a margin, so most writes can leave the expiry alone.
        local refill, ttl = ((cap - whole) * unit + capPart - part) / gain / 1e6, nil
        if own or not stored or seconds + refill + 1.1 > expiry then
          ttl = refill < 5e9 and refill * 1.25 + (own and 86402 or 3) or 6.25e9
          ttl = ttl - ttl % 1
          expiry = seconds + ttl
          if ttl ~= lastTTL then lastTTL, lastTTLText = ttl, string.format('%d', ttl) end
        end
        call('HSET', key, field, pack(due == stamp and SHORT or LONG, whole, part, stamp, expiry, due))
        if ttl then call('EXPIRE', key, lastTTLText) end
      end
      if stored and stored ~= field then call('HDEL', key, stored) end
    end
  end
end

reply[1] = pack('<i7i4', time, members)
if notes then reply[#reply + 1] = table.concat(notes) end
return table.concat(reply)
