-- This goes before script.lua. miniredis has no struct library, so here is what the script uses of
-- it: little-endian signed integers (i and a size), a byte (B), and a string after its length (Bc0).
local struct = rawget(_G, 'struct') or {
  pack = function(format, ...)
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
  end,

  unpack = function(format, s, at)
    local values = {}
    for letter, digit in format:gmatch('(%a)(%d?)') do
      local size, value = tonumber(digit) or 1, nil
      if letter == 'c' then
        size = table.remove(values)
        value = s:sub(at, at + size - 1)
      else
        local bytes = { s:byte(at, at + size - 1) }
        value = letter == 'B' and bytes[1] or (bytes[size] + 128) % 256 - 128
        for i = size - 1, 1, -1 do value = value * 256 + bytes[i] end
      end
      values[#values + 1] = value
      at = at + size
    end
    values[#values + 1] = at
    return unpack(values)
  end,
}
